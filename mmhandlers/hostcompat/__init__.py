"""The start-up shim that keeps the stock host alive on transformers 5, and its wheel."""
