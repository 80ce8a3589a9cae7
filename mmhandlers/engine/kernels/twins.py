"""The plain twin of each Triton kernel. Sums and products are in float32, whatever is stored."""

import torch
from torch.nn.functional import scaled_dot_product_attention, silu

from mmhandlers.engine.prefix_cache import PAGE

GATHERED_TOKENS = 2**16  # rows times width, copied out of the pool at once


def add_rms_norm(
    update: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    update_weight: torch.Tensor | None,
    epsilon: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The norm of `residual + update`, and that sum. GLM also norms the update first. [tokens, width]."""
    if update_weight is not None:
        update = _rms_norm(update, update_weight, epsilon).to(update.dtype)
    total = update.clone() if residual is None else residual + update
    return _rms_norm(total, weight, epsilon).to(total.dtype), total


def rotate_and_store(
    heads: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    states: torch.Tensor,
    slots: torch.Tensor,
    head_weights: torch.Tensor | None,
    epsilon: float,
    interleaved: bool,
) -> torch.Tensor:
    """Give queries and keys their positions, store keys and values in `slots`, and return the queries.

    `heads` is [tokens, query + key + value heads, size], and `states` is [2, slots, key heads, size].
    `cos` and `sin` are [tokens, at most size]. With `head_weights`, [2, size], each head is normed first.
    """
    key_heads, turned = states.shape[2], cos.shape[1]
    query, key, value = heads.split([heads.shape[1] - 2 * key_heads, key_heads, key_heads], 1)
    if head_weights is not None:
        query, key = _rms_norm(query, head_weights[0], epsilon), _rms_norm(key, head_weights[1], epsilon)

    def rotate(head: torch.Tensor) -> torch.Tensor:
        front = head[..., :turned].float()
        first, second = front.unflatten(2, (-1, 2)).unbind(3) if interleaved else front.chunk(2, 2)
        quarter_turn = torch.stack([-second, first], 3 if interleaved else 2).flatten(2)
        front = front * cos[:, None] + quarter_turn * sin[:, None]
        return torch.cat([front, head[..., turned:].float()], 2).to(heads.dtype)

    states.index_copy_(1, slots, torch.stack([rotate(key), value]))
    return rotate(query)


def silu_and_multiply(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """Both are [tokens, width], and may be the halves of one tensor."""
    return (silu(gate.float()) * up).to(gate.dtype)


def paged_attention(
    query: torch.Tensor,
    states: torch.Tensor,
    pages: torch.Tensor,
    offsets: torch.Tensor,
    lengths: torch.Tensor,
    scale: float,
    window: int,
) -> torch.Tensor:
    """Attend each row's query, [rows, heads, size], to its last `window` tokens in `pages[offsets:]`."""
    gathered = gathered_slots(pages, offsets, lengths, min(window, int(lengths.max())), query.dtype)
    return gathered_attention(query, states, *gathered, scale)


def gathered_slots(
    pages: torch.Tensor, offsets: torch.Tensor, lengths: torch.Tensor, width: int, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's last `width` slots, and their mask. Padding repeats a slot: a masked NaN would spread."""
    last = lengths[:, None] - 1
    places = torch.arange(width, device=pages.device) + (last + 1 - width).clamp(min=0)
    mask = torch.zeros(len(lengths), width, dtype=dtype, device=pages.device).masked_fill_(
        places > last, -torch.inf
    )
    places = places.minimum(last)
    return pages[offsets[:, None] + places // PAGE] * PAGE + places % PAGE, mask[:, None, None]


def gathered_attention(
    query: torch.Tensor, states: torch.Tensor, slots: torch.Tensor, mask: torch.Tensor, scale: float
) -> torch.Tensor:
    # The heads that share a key head go in as its queries, so keys and values are copied only once.
    grouped, step = query.unflatten(1, (states.shape[2], -1)), max(1, GATHERED_TOKENS // slots.shape[1])
    outputs = []
    for queries, own, masks in zip(grouped.split(step), slots.split(step), mask.split(step), strict=True):
        keys, values = states.index_select(1, own.flatten()).unflatten(1, own.shape).transpose(2, 3)
        outputs.append(scaled_dot_product_attention(queries, keys, values, masks, scale=scale))
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).flatten(1, 2)


def _rms_norm(values: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    values = values.float()
    return values * (values.square().mean(dim=-1, keepdim=True) + epsilon).rsqrt() * weight
