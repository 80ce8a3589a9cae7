"""On a CPU, keep weights in 16 bits and go on computing in 32. Decoding is bound by reading them."""

import logging
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

logger = logging.getLogger(__name__)

TOLERANCE = 2**-24  # of a matrix's norm: what rounding to float32 already costs


class NarrowLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        bias = None if linear.bias is None else linear.bias.detach()
        self.packed = torch.ops.quantized.linear_prepack_fp16(linear.weight.detach(), bias)
        # The usual entry searches its arguments for tracing stand-ins, a quarter of a small model's step.
        self._multiply = torch.ops.quantized.linear_dynamic_fp16.op

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._multiply(inputs, self.packed)


def narrow_weights(network: nn.Module) -> None:
    """Swap the linear layers that lose nothing by it: those of a checkpoint that was stored in 16 bits."""
    try:
        NarrowLinear(nn.Linear(1, 1))(torch.zeros(1, 1))
    except (AttributeError, RuntimeError):
        logger.info("This CPU or torch build has no 16-bit weight kernel; weights stay in float32.")
        return
    places = [
        (parent, name)
        for parent in network.modules()
        for name, child in parent.named_children()
        # An adapter reads the weights of the layer that it wraps, and its own.
        if type(child) is nn.Linear and name != "base_layer" and not isinstance(parent, nn.ModuleDict)
    ]
    places.sort(key=lambda place: -getattr(*place).weight.numel())  # so that the threads end together
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(lambda place: _swap(*place), places))


def _swap(parent: nn.Module, name: str) -> None:
    linear = getattr(parent, name)
    if _fits_float16(linear.weight.detach()):
        setattr(parent, name, NarrowLinear(linear))


def _fits_float16(weight: torch.Tensor) -> bool:
    blocks = weight.flatten().split(2**18)  # small enough to stay in the processor's cache
    lost = sum(float(torch.dist(block, block.half().float())) ** 2 for block in blocks)
    return lost**0.5 <= TOLERANCE * float(weight.norm())
