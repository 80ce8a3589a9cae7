"""Build the fastest loop that proves itself on this model and this machine."""
