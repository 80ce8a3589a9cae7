"""The Triton kernels against their twins, at the shapes of real models.

    TRITON_INTERPRET=1 python -m tests.gpu.kernel_cases    runs them on a CPU
    python -m tests.gpu.kernel_cases                       compiles them for each card, with no GPU

Triton reads that variable when it is imported, so each needs a process of its own.
"""

import os
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mmhandlers.engine.kernels import delta, delta_twin, layer, paged, twins
from mmhandlers.engine.startup.probes import TIGHT, compare

TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int64: "i64"}
TARGETS = [
    (75, torch.float16),
    (75, torch.float32),
    (80, torch.bfloat16),
    (89, torch.float16),
    (90, torch.bfloat16),
]
SHARED_BYTES = 64 * 1024  # a T4's


def cases(dtype, device):
    """Pairs of a wrapper and its arguments."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    yield layer.add_rms_norm, (random(3, 576), None, random(576), None, 1e-5)
    yield layer.add_rms_norm, (random(3, 3584), random(3, 3584) * 3000, random(3584), None, 1e-6)
    yield layer.add_rms_norm, (random(1, 1536), random(1, 1536), random(1536), random(1536), 1e-5)
    gains = random(2, 2560).float()  # as Gemma's are, with 1 added
    yield layer.add_rms_norm, (random(2, 2560), random(2, 2560), *gains, 1e-6)
    yield layer.silu_and_multiply, (random(3, 2 * 4608) * 30).chunk(2, 1)
    slots = torch.tensor([40, 7, 21], device=device)
    for heads, key_heads, size, turned, norms, interleaved in [
        (7, 1, 128, 128, None, False),  # Qwen2-VL
        (4, 2, 128, 128, random(2, 128), False),  # Qwen3-VL
        (4, 1, 256, 64, random(2, 256).float(), False),  # Qwen3.5
        (4, 2, 96, 48, None, True),  # GLM
    ]:
        states, angles = random(2, 48, key_heads, size), random(3, turned)
        inputs = random(3, heads + 2 * key_heads, size)
        yield (
            layer.rotate_and_store,
            (inputs, angles.cos(), angles.sin(), states, slots, norms, 1e-6, interleaved),
        )
    for heads, key_heads, size, window in [
        (14, 2, 128, 2**30),
        (2, 2, 80, 600),
        (9, 3, 64, 69),
        (8, 4, 256, 100),
    ]:
        lengths, offsets = torch.tensor([1, 70, 600]), torch.tensor([0, 1, 6])
        pages = torch.randperm(60, generator=generator)[:44]
        states = torch.full((2, 60 * 16, key_heads, size), torch.nan, dtype=dtype, device=device)
        used, _ = twins.gathered_slots(pages, offsets, lengths, 600, dtype)
        states[:, used.unique()] = random(2, int(lengths.sum()), key_heads, size)
        tables = (each.to(device) for each in (pages, offsets, lengths))
        yield paged.paged_attention, (random(3, heads, size), states, *tables, size**-0.5, window)
    yield from delta_cases(random, device)


def delta_cases(random, device):
    """A decode step, and a prefill of two prompts with a snapshot."""
    saves = torch.zeros(71, dtype=torch.long).index_fill(0, torch.tensor([20]), 4).to(device)
    prefill = (torch.tensor([0, 70, 71], device=device), saves)
    for key_heads, heads, key_size, size, runs in [(2, 4, 128, 128, (None, None)), (1, 2, 24, 20, prefill)]:
        tokens = 2 if runs[0] is None else 71
        gates = (-random(tokens, heads).float().abs() / 10, random(tokens, heads).sigmoid())
        memories, slots = random(5, heads, size, key_size).float(), torch.tensor([3, 2], device=device)
        yield (
            delta.delta_rule,
            (random(tokens, 2 * key_heads * key_size + heads * size), *gates, memories, slots, *runs),
        )


def check(dtype, device):
    """Returns how many calls were compared."""
    pairs = list(zip(cases(dtype, device), cases(dtype, device), strict=True))
    for (kernel, arguments), (_, same) in pairs:
        twin = delta_twin.delta_rule if kernel is delta.delta_rule else getattr(twins, kernel.__name__)
        found, expected = kernel(*arguments), twin(*same)
        if kernel is delta.delta_rule:
            found, expected = (found, arguments[3]), (expected, same[3])
        if kernel is layer.rotate_and_store:
            found, expected = (found, *arguments[3]), (expected, *same[3])
        for pair in zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]:
            compare(*pair, TIGHT[dtype] / 2, kernel.__name__)
    return len(pairs)


def compile_for(card, dtype):
    """Each launch that the wrappers make, with the arguments that they give. Returns the kernels' names."""
    names = set()

    def compile_launch(kernel, *arguments, grid, warmup, num_warps=4, **constants):
        signature = dict(zip(kernel.arg_names, map(_type_of, arguments), strict=False))
        if not triton.__version__.startswith(("3.1.", "3.2.")):
            signature |= dict.fromkeys(constants, "constexpr")
        source = ASTSource(kernel, signature, constants)
        compiled = triton.compile(
            source, target=GPUTarget("cuda", card, 32), options={"num_warps": num_warps}
        )
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_BYTES, (kernel.__name__, compiled.metadata.shared)
        names.add(kernel.__name__)

    with mock.patch.object(triton.JITFunction, "run", compile_launch):
        for kernel, arguments in cases(dtype, "cpu"):
            kernel(*arguments)
    return names


def _type_of(argument):
    if isinstance(argument, torch.Tensor):
        return f"*{TYPES[argument.dtype]}"
    return "i32" if isinstance(argument, int) else "fp32"


if __name__ == "__main__":
    with mock.patch.object(paged, "_multiprocessors", lambda _: 4):
        if os.environ.get("TRITON_INTERPRET"):  # its bfloat16 is garbage
            print(
                *(
                    f"{check(dtype, 'cpu')} agree in {TYPES[dtype]}"
                    for dtype in (torch.float32, torch.float16)
                ),
                sep="\n",
            )
        else:
            for card, dtype in TARGETS:
                print(f"{len(compile_for(card, dtype))} compile for sm_{card} in {TYPES[dtype]}")
