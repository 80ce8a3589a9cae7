"""The operators that have no CPU kernel: torch's built-in attention, and our Triton kernels."""

from functools import partial
from itertools import pairwise

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import handle_torch_function

from tests.simulated.marks import card_of, current_card, tensors_in

AMPERE, HOPPER = (8, 0), (9, 0)
TRITON_LAUNCHES = {
    "add_rms_norm": 1,
    "rotate_and_store": 1,
    "silu_and_multiply": 1,
    "paged_attention": 2,
    "delta_rule": 1,
}
# The arguments that a kernel reads as dense, and that its wrapper does not make so.
DENSE = {
    "add_rms_norm": (1, 2, 3),
    "rotate_and_store": (3, 4, 5),
    "paged_attention": (1, 2, 3, 4),
    "delta_rule": (3, 4, 5, 6),
}


def as_one_call(twin):
    """The simulation sees the twin as a single operator, and nothing of what it does inside."""
    return lambda *args: handle_torch_function(twin, tensors_in(args), *args)


def check_triton_call(name, args):
    _require(
        {card_of(each) for each in tensors_in(args)} == {current_card()}, "Triton runs on the current card"
    )
    dense = tensors_in([args[index] for index in DENSE.get(name, ())])
    _require(all(each.is_contiguous() for each in dense), f"{name} was given a strided tensor")


def attention_kernel(capability, query, key, value, attn_mask=None, dropout_p=0, is_causal=False, **_):
    """By the main rules of torch 2.5. Only "math" needs memory for queries times keys."""
    is_ampere = capability >= AMPERE
    if query.ndim != 4 or any(each.stride(-1) != 1 for each in (query, key, value)):
        return "math"
    if capability >= HOPPER and query.itemsize == 2 and torch.backends.cuda.cudnn_sdp_enabled():
        return "cudnn"  # recent torch tries it first
    is_plain = attn_mask is None and (not is_causal or query.shape[2] == key.shape[2])
    if is_ampere and is_plain and query.itemsize == 2 and query.shape[3] <= 256:
        return "flash"
    is_aligned = query.shape[3] * query.itemsize % 16 == 0
    has_dtype = is_ampere or query.dtype != torch.bfloat16
    return "efficient" if is_aligned and has_dtype and query.shape[:2] == key.shape[:2] else "math"


def _flash(
    gpu,
    query,
    key,
    value,
    query_starts,
    key_starts,
    most_queries,
    most_keys,
    _,
    causal,
    __,
    *,
    scale,
    window_size_left=None,
    window_size_right=None,
):
    _require(gpu.capability >= AMPERE, "FlashAttention only supports Ampere GPUs or newer")
    _require(query.itemsize == 2, "FlashAttention only supports fp16 and bf16")
    _require(query.shape[2] <= 256, "FlashAttention only supports head sizes up to 256")
    gpu.note("flash")
    reach = (window_size_left, 0 if causal else window_size_right)
    return (_varlen(query, key, value, query_starts, key_starts, most_queries, most_keys, reach, scale),)


def _efficient(
    gpu, query, key, value, _, query_starts, key_starts, most_queries, most_keys, __, mask, *, scale
):
    _require(len(query) == 1 and query.shape[2] == key.shape[2], "cutlassF: queries and keys differ in heads")
    _require(gpu.capability >= AMPERE or query.dtype != torch.bfloat16, "cutlassF: no kernel for bfloat16")
    _require(mask in (0, 2), "only these masks are simulated")
    gpu.note("efficient")
    states = (query[0], key[0], value[0])
    return (
        _varlen(
            *states, query_starts, key_starts, most_queries, most_keys, (None, 0 if mask else None), scale
        )[None],
    )


def _varlen(query, key, value, query_starts, key_starts, most_queries, most_keys, reach, scale):
    """`reach` is how far back and ahead a query sees. As on a card, a sequence too long is not computed."""
    _require(query_starts.dtype == key_starts.dtype == torch.int32, "cu_seqlens must have dtype int32")
    for each in (query, key, value):
        is_aligned = all(size * each.itemsize % 16 == 0 for size in (each.shape[2], *each.stride()[:2]))
        _require(is_aligned and each.stride(2) == 1, "the tensor is not correctly aligned")
    output, group = torch.full(query.shape, torch.nan, dtype=query.dtype), query.shape[1] // key.shape[1]
    for (first, last), (start, stop) in zip(
        *(pairwise(each.tolist()) for each in (query_starts, key_starts)), strict=True
    ):
        if last - first <= most_queries and stop - start <= most_keys:
            states = [each[start:stop].repeat_interleave(group, 1) for each in (key, value)]
            states = [each.transpose(0, 1)[None].float() for each in (query[first:last], *states)]
            back, ahead = (most_keys if each is None else each for each in reach)
            known = stop - start - last + first
            seen = (
                torch.ones(last - first, stop - start, dtype=torch.bool)
                .tril(known + ahead)
                .triu(known - back)
            )
            output[first:last] = scaled_dot_product_attention(*states, seen, scale=scale)[0].transpose(0, 1)
    return output


def _histc(values, *arguments, **named):
    """Only CUDA's takes integers."""
    return torch.histc(values.float(), *arguments, **named).to(values.dtype)


def _require(holds, message):
    if not holds:
        raise RuntimeError(message)


BUILT_IN = {
    "_flash_attention_forward": lambda gpu: partial(_flash, gpu),
    "_efficient_attention_forward": lambda gpu: partial(_efficient, gpu),
    "histc": lambda _: _histc,
}
