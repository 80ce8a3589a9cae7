"""The two projectors. Attribute names are the keys of projector.pt."""

from pathlib import Path

import torch
from torch import nn

from mmhandlers.checkpoint.strictness import loading
from mmhandlers.models.laguna.spec import Spec


class Resampler(nn.Module):
    """Learned queries attend over all tiles at once, with one head and no key or value projection."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.empty(spec.visual_tokens, spec.hidden_dim))
        self.input = nn.Linear(spec.input_dim, spec.hidden_dim)
        self.norm = nn.LayerNorm(spec.hidden_dim)
        self.output = nn.Linear(spec.hidden_dim, spec.embedding_dim)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        keys = self.norm(self.input(features))  # [rows, hidden]
        attention = torch.softmax(self.queries @ keys.T / keys.shape[-1] ** 0.5, dim=-1)
        return self.output(self.norm(attention @ keys + self.queries))


def load_projector(path: Path, spec: Spec) -> nn.Module:
    projector: nn.Module
    if spec.projector == "resampler":
        projector = Resampler(spec)
    else:
        projector = nn.Sequential(
            nn.Linear(spec.input_dim, spec.hidden_dim),
            nn.GELU(),
            nn.Linear(spec.hidden_dim, spec.embedding_dim),
        )
    with loading(str(path)):
        projector.load_state_dict(torch.load(path, map_location="cpu", weights_only=True), strict=True)
    return projector.eval()
