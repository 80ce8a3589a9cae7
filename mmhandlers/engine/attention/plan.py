"""The seam between a decoder layer and the caches."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from mmhandlers.engine.attention.recurrent import RecurrentDecode


class Plan(ABC):
    """Where the tokens of one pass keep their states, and what each may see."""

    recurrence: "RecurrentDecode | None" = None  # for layers of linear attention

    @abstractmethod
    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """Store the new states and attend: [batch, heads, tokens, size] to [batch, tokens, heads, size].

        `layer` counts only those that have keys and values.
        """
