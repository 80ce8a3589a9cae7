"""Triton kernels for one query a row over paged keys. `twins.py` has the contract.

The query heads that share a key head form one tile. A row's keys are dealt out to several programs, so
that a single stream fills the card, and their outputs are merged by their softmax weights.
"""

from functools import cache

import torch
import triton
import triton.language as tl

from mmhandlers.engine.prefix_cache import PAGE

MOST_SPLITS = 32
SMALLEST_DOT = 16  # rows and columns that tl.dot needs
TILE_BYTES = 16_384  # of keys, and as much of values: a T4 has 64 KB of shared memory


# Triton compiles again for each alignment of an argument, which must never happen during a request.
@triton.jit(do_not_specialize=["pages", "offsets", "lengths", "window"])
def _attend_to_split(
    queries, keys, values, pages, offsets, lengths, parts, weights, scale, window,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr, SIZE_BLOCK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row, key_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    members, axis = tl.arange(0, GROUP_BLOCK), tl.arange(0, SIZE_BLOCK)
    is_member, inside = members < GROUP, axis < SIZE
    heads = (row * KEY_HEADS + key_head) * GROUP + members
    is_query = is_member[:, None] & inside[None, :]
    query = tl.load(queries + heads[:, None] * SIZE + axis[None, :], is_query, 0.0)
    table, length = pages + tl.load(offsets + row), tl.load(lengths + row).to(tl.int32)
    peak = tl.full([GROUP_BLOCK], -1e30, tl.float32)
    total = tl.zeros([GROUP_BLOCK], tl.float32)
    output = tl.zeros([GROUP_BLOCK, SIZE_BLOCK], tl.float32)
    start = tl.maximum(length - window, 0) + split * TILE
    while start < length:
        tokens = start + tl.arange(0, TILE)
        is_token = tokens < length
        slots = tl.load(table + tokens // PAGE, is_token, 0) * PAGE + tokens % PAGE
        places = ((slots * KEY_HEADS + key_head) * SIZE)[:, None] + axis[None, :]
        is_state = is_token[:, None] & inside[None, :]
        key, value = tl.load(keys + places, is_state, 0.0), tl.load(values + places, is_state, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where(is_token[None, :], scores, -1e30)
        higher = tl.maximum(peak, tl.max(scores, 1))
        shares, fading = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        output = output * fading[:, None] + tl.dot(shares.to(value.dtype), value, input_precision="ieee")
        total = total * fading + tl.sum(shares, 1)
        peak = higher
        start += splits * TILE
    total = tl.where(total == 0, 1.0, total)  # a split that had no tokens; its peak leaves it no weight
    own = heads * splits + split
    tl.store(parts + own[:, None] * SIZE + axis[None, :], output / total[:, None], is_query)
    tl.store(weights + own, peak + tl.log(total), is_member)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    parts, weights, outputs, splits, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, SPLIT_BLOCK: tl.constexpr
):
    head, split, axis = tl.program_id(0), tl.arange(0, SPLIT_BLOCK), tl.arange(0, SIZE_BLOCK)
    own, is_split, inside = head * splits + split, split < splits, axis < SIZE
    weight = tl.load(weights + own, is_split, -1e30)
    shares = tl.exp(weight - tl.max(weight, 0))
    part = tl.load(parts + own[:, None] * SIZE + axis[None, :], is_split[:, None] & inside[None, :], 0.0)
    output = tl.sum(part * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(outputs + head * SIZE + axis, output.to(outputs.dtype.element_ty), inside)


def paged_attention(
    query: torch.Tensor,
    states: torch.Tensor,
    pages: torch.Tensor,
    offsets: torch.Tensor,
    lengths: torch.Tensor,
    scale: float,
    window: int,
) -> torch.Tensor:
    query = query.contiguous()
    (rows, heads, size), key_heads = query.shape, states.shape[2]
    # Rows differ in length, so even a full batch is split: its longest row would finish alone.
    splits = min(MOST_SPLITS, max(4, triton.cdiv(2 * _multiprocessors(query.device), rows * key_heads)))
    parts = query.new_empty(rows, heads, splits, size, dtype=torch.float32)
    weights, output = parts.new_empty(rows, heads, splits), torch.empty_like(query)
    size_block = _block(size)
    _attend_to_split[rows, key_heads, splits](
        query, states[0], states[1], pages, offsets, lengths, parts, weights, scale, window,
        KEY_HEADS=key_heads, GROUP=heads // key_heads, SIZE=size, PAGE=PAGE,
        GROUP_BLOCK=_block(heads // key_heads), SIZE_BLOCK=size_block,
        TILE=min(64, _block(TILE_BYTES // (size_block * query.itemsize))),
    )  # fmt: skip
    _merge_splits[(rows * heads,)](
        parts, weights, output, splits, SIZE=size, SIZE_BLOCK=size_block, SPLIT_BLOCK=MOST_SPLITS
    )
    return output


def _block(size: int) -> int:
    return max(SMALLEST_DOT, triton.next_power_of_2(size))


@cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
