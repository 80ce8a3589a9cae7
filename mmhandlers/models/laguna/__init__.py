"""Laguna Vision checkpoints: tile features, projected in front of a language model's prompt."""

from mmhandlers.models.laguna.model import Laguna

__all__ = ["Laguna"]
