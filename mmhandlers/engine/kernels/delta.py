"""A Triton kernel for the gated delta rule. `delta_twin.py` has the contract.

A program holds a few rows of one head's memory in registers, and walks through one sequence's tokens.
"""

import torch
import triton
import triton.language as tl

ROWS = 16


@triton.jit
def _unit(vector):
    return vector / tl.sqrt(tl.sum(vector * vector, 0) + 1e-6)


# Triton compiles again for each alignment of an argument, which must never happen during a request.
@triton.jit(do_not_specialize=["slots", "bounds", "saves"])
def _delta_rule(
    heads, decays, strengths, memories, slots, bounds, saves, outputs, scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr, ROWS: tl.constexpr, HAS_RUNS: tl.constexpr,
):  # fmt: skip
    sequence, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rows, axis = tl.program_id(2) * ROWS + tl.arange(0, ROWS), tl.arange(0, KEY_BLOCK)
    is_row, inside = rows < SIZE, axis < KEY_SIZE
    is_cell = is_row[:, None] & inside[None, :]
    cells = memories + (head * SIZE + rows[:, None]) * KEY_SIZE + axis[None, :]
    own = cells + tl.load(slots + sequence) * (HEADS * SIZE * KEY_SIZE)
    memory = tl.load(own, is_cell, 0.0)
    if HAS_RUNS:
        token, stop = tl.load(bounds + sequence), tl.load(bounds + sequence + 1)
    else:
        token, stop = sequence, sequence + 1
    queries = head // (HEADS // KEY_HEADS) * KEY_SIZE + axis
    while token < stop:
        source = heads + token * (2 * KEY_HEADS * KEY_SIZE + HEADS * SIZE)
        query = _unit(tl.load(source + queries, inside, 0.0).to(tl.float32)) * scale
        key = _unit(tl.load(source + KEY_HEADS * KEY_SIZE + queries, inside, 0.0).to(tl.float32))
        value = tl.load(source + 2 * KEY_HEADS * KEY_SIZE + head * SIZE + rows, is_row, 0.0).to(tl.float32)
        strength = tl.load(strengths + token * HEADS + head).to(tl.float32)
        memory *= tl.exp(tl.load(decays + token * HEADS + head))
        memory += ((value - tl.sum(memory * key[None, :], 1)) * strength)[:, None] * key[None, :]
        output = tl.sum(memory * query[None, :], 1).to(outputs.dtype.element_ty)
        tl.store(outputs + (token * HEADS + head) * SIZE + rows, output, is_row)
        if HAS_RUNS:
            save = tl.load(saves + token)
            if save > 0:
                tl.store(cells + save * (HEADS * SIZE * KEY_SIZE), memory, is_cell)
        token += 1
    tl.store(own, memory, is_cell)


def delta_rule(
    heads: torch.Tensor,
    decay: torch.Tensor,
    strength: torch.Tensor,
    memories: torch.Tensor,
    slots: torch.Tensor,
    bounds: torch.Tensor | None,
    saves: torch.Tensor | None,
) -> torch.Tensor:
    _, count, size, key_size = memories.shape
    outputs = heads.new_empty(len(heads), count, size)
    _delta_rule[len(slots), count, triton.cdiv(size, ROWS)](
        heads.contiguous(), decay.contiguous(), strength.contiguous(), memories, slots,
        slots if bounds is None else bounds, slots if saves is None else saves, outputs, key_size**-0.5,
        KEY_HEADS=(heads.shape[1] - count * size) // (2 * key_size), HEADS=count, KEY_SIZE=key_size,
        SIZE=size, KEY_BLOCK=triton.next_power_of_2(key_size), ROWS=ROWS, HAS_RUNS=bounds is not None,
        num_warps=1,
    )  # fmt: skip
    return outputs
