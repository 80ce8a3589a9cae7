"""Triton kernels for the small operations between a layer's products. `twins.py` has their contracts."""

import torch
import triton
import triton.language as tl

SILU_BLOCK = 1024


@triton.jit
def _normed(values, weight, epsilon, WIDTH: tl.constexpr):
    return values / tl.sqrt(tl.sum(values * values, 0) / WIDTH + epsilon) * weight.to(tl.float32)


@triton.jit
def _add_rms_norm(
    update, residual, weight, update_weight, normed, totals, epsilon,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ADDS: tl.constexpr, NORMS_UPDATE: tl.constexpr,
):  # fmt: skip
    axis = tl.arange(0, BLOCK)
    inside = axis < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + axis
    stored = totals.dtype.element_ty
    total = tl.load(update + places, inside, 0.0).to(tl.float32)
    if NORMS_UPDATE:
        total = (
            _normed(total, tl.load(update_weight + axis, inside, 0.0), epsilon, WIDTH)
            .to(stored)
            .to(tl.float32)
        )
    if ADDS:
        total = (total + tl.load(residual + places, inside, 0.0).to(tl.float32)).to(stored).to(tl.float32)
    tl.store(totals + places, total.to(stored), inside)
    tl.store(
        normed + places,
        _normed(total, tl.load(weight + axis, inside, 0.0), epsilon, WIDTH).to(stored),
        inside,
    )


def add_rms_norm(
    update: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    update_weight: torch.Tensor | None,
    epsilon: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    update = update.contiguous()
    tokens, width = update.shape
    normed, total = torch.empty_like(update), torch.empty_like(update)
    block = triton.next_power_of_2(width)
    _add_rms_norm[(tokens,)](
        update, update if residual is None else residual, weight,
        weight if update_weight is None else update_weight, normed, total, epsilon,
        WIDTH=width, BLOCK=block, ADDS=residual is not None, NORMS_UPDATE=update_weight is not None,
        num_warps=8 if block > 2048 else 4,
    )  # fmt: skip
    return normed, total


# Triton compiles again for each alignment of an argument, which must never happen during a request.
@triton.jit(do_not_specialize=["slots"])
def _rotate_and_store(
    heads, cos, sin, keys, values, slots, head_weights, queries, epsilon,
    QUERY_HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, TURNED: tl.constexpr,
    BLOCK: tl.constexpr, NORMS: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """One program for each query head of a token, and for each key head with its value."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    axis = tl.arange(0, BLOCK)
    inside, turns = axis < SIZE, axis < TURNED
    if INTERLEAVED:
        is_first = axis % 2 == 0
        partner = tl.where(is_first, axis + 1, axis - 1)
    else:
        is_first = axis < TURNED // 2
        partner = tl.where(is_first, axis + TURNED // 2, axis - TURNED // 2)
    source = heads + (token * (QUERY_HEADS + 2 * KEY_HEADS) + head) * SIZE
    own = tl.load(source + axis, inside, 0.0).to(tl.float32)
    other = tl.load(source + partner, turns, 0.0).to(tl.float32)
    if NORMS:
        weight = head_weights + tl.where(head < QUERY_HEADS, 0, SIZE)
        root = tl.sqrt(tl.sum(own * own, 0) / SIZE + epsilon)
        own = own / root * tl.load(weight + axis, inside, 0.0).to(tl.float32)
        other = other / root * tl.load(weight + partner, turns, 0.0).to(tl.float32)
    along = tl.load(cos + token * TURNED + axis, turns, 1.0).to(tl.float32)
    across = tl.load(sin + token * TURNED + axis, turns, 0.0).to(tl.float32)
    rotated = (own * along + tl.where(is_first, -other, other) * across).to(queries.dtype.element_ty)
    if head < QUERY_HEADS:
        tl.store(queries + (token * QUERY_HEADS + head) * SIZE + axis, rotated, inside)
    else:
        places = (tl.load(slots + token) * KEY_HEADS + head - QUERY_HEADS) * SIZE + axis
        tl.store(keys + places, rotated, inside)
        tl.store(values + places, tl.load(source + KEY_HEADS * SIZE + axis, inside, 0.0), inside)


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
    (tokens, count, size), key_heads = heads.shape, states.shape[2]
    query_heads = count - 2 * key_heads
    queries = heads.new_empty(tokens, query_heads, size)
    _rotate_and_store[tokens, query_heads + key_heads](
        heads.contiguous(), cos.contiguous(), sin.contiguous(), states[0], states[1], slots,
        heads if head_weights is None else head_weights, queries, epsilon,
        QUERY_HEADS=query_heads, KEY_HEADS=key_heads, SIZE=size, TURNED=cos.shape[1],
        BLOCK=triton.next_power_of_2(size), NORMS=head_weights is not None, INTERLEAVED=interleaved,
        num_warps=1,
    )  # fmt: skip
    return queries


@triton.jit
def _silu_and_multiply(gates, ups, products, WIDTH: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    axis = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = axis < WIDTH
    gate = tl.load(gates + token * STRIDE + axis, inside, 0.0).to(tl.float32)
    up = tl.load(ups + token * STRIDE + axis, inside, 0.0).to(tl.float32)
    product = gate / (1 + tl.exp(-gate)) * up
    tl.store(products + token * WIDTH + axis, product.to(products.dtype.element_ty), inside)


def silu_and_multiply(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    tokens, width = gate.shape
    products = gate.new_empty(tokens, width)
    _silu_and_multiply[tokens, triton.cdiv(width, SILU_BLOCK)](
        gate, up, products, WIDTH=width, STRIDE=gate.stride(0), BLOCK=SILU_BLOCK
    )
    return products
