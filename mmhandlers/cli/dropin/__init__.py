"""The files that make a model folder into an endpoint, and how they get there."""
