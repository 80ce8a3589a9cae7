"""Linear attention by the gated delta rule, which keeps a state of fixed size in place of keys and values."""

from typing import Any

import torch
from torch.nn.functional import silu, softplus


def projections_of(module: Any) -> list[Any]:
    """The linear layers that read a transformers gated delta net's input, in the order that `mix` takes."""
    return [module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a]


class LinearAttention:
    """What lies between one layer's projections. transformers' own would run packed prompts together."""

    def __init__(self, module: Any, index: int) -> None:
        self.index = index  # among the layers of its kind
        self.taps = module.conv1d.weight.detach()[:, 0].T.float().contiguous()  # [reach, channels]
        self.rate = -module.A_log.detach().float().exp()
        self.rate_bias = module.dt_bias.detach().float()
        self.norm = module.norm
        self.state_shape = (module.num_v_heads, module.head_v_dim, module.head_k_dim)
        self.widths = [module.conv_dim, module.value_dim, module.num_v_heads, module.num_v_heads]

    def mix(self, projected: list[torch.Tensor], plan: Any) -> torch.Tensor:
        """Advance the sequences' states. The projections, joined or apart, are [tokens, width]."""
        heads, gate, strength, pace = projected if len(projected) > 1 else projected[0].split(self.widths, 1)
        heads = silu(plan.recurrence.convolve(self.index, heads, self.taps)).to(gate.dtype)
        decay = softplus(pace + self.rate_bias).mul_(self.rate)
        output = plan.recurrence.recur(self.index, heads, decay, strength.sigmoid())
        return self.norm(output, gate.unflatten(1, output.shape[1:])).flatten(1)

    def forward(self, module: Any, hidden_states: torch.Tensor, plan: Any, **_: Any) -> torch.Tensor:
        """Stand in for the module's own forward pass."""
        projected = [each(hidden_states).flatten(0, 1) for each in projections_of(module)]
        return module.out_proj(self.mix(projected, plan).unflatten(0, hidden_states.shape[:2]))
