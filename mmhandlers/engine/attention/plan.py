"""The seam between a decoder layer and the KV cache."""

from typing import Protocol

import torch


class Plan(Protocol):
    """Where the tokens of one pass keep their states, and what each may see.

    It is told the layer, so a plan can give some layers a window, or an encoder's keys.
    """

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """Store the new states and attend: [batch, heads, tokens, size] to [batch, tokens, heads, size]."""
