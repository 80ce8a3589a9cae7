"""Loading, and one module per kind of model with its prompt, processor call and quirks."""
