"""Laguna Vision checkpoints: tile features, projected in front of a language model's prompt."""
