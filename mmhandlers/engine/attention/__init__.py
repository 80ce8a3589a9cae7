"""Attention over sequences of different lengths, with no padding."""
