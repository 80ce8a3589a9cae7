"""One file for each family of models, and the registry. No other code names a model type."""
