"""On a CPU, keep weights in 16 bits and go on computing in 32. Decoding is bound by reading them."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn
from torch.nn.functional import linear

from mmhandlers.engine.cpu.int8_product import Int8Product, overflows
from mmhandlers.errors import StartupError
from mmhandlers.network.decoder import suits_fast_path
from mmhandlers.network.encoder_decoder import EncoderDecoder
from mmhandlers.network.model import Model
from mmhandlers.settings import Settings

logger = logging.getLogger(__name__)

TOLERANCE = 2**-24  # of a matrix's norm: what rounding to float32 already costs


def is_float32_on_cpu(network: Any) -> bool:
    return network.device.type == "cpu" and network.dtype == torch.float32


class Fp16Linear(nn.Module):
    """Linear layers that read the same input, with their outputs side by side. Float32 until it is packed."""

    def __init__(self, *layers: nn.Linear) -> None:
        super().__init__()
        self.weights = [layer.weight.detach() for layer in layers]
        self.biases = [None if layer.bias is None else layer.bias.detach() for layer in layers]
        self.size = sum(weight.numel() for weight in self.weights)
        self.packed: Any = None
        self.weight = torch.empty(0)  # some models ask for its dtype; one that computes with it fails

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.packed is not None:
            return self._multiply(inputs, self.packed)
        outputs = [linear(inputs, *pair) for pair in zip(self.weights, self.biases, strict=True)]
        return torch.cat(outputs, dim=-1) if len(outputs) > 1 else outputs[0]

    def loses_nothing(self) -> bool:
        """True of a checkpoint that was stored in 16 bits."""
        return all(map(_fits_float16, self.weights))

    def pack(self) -> None:
        # The usual entry searches its arguments for tracing stand-ins, a quarter of a small model's step.
        self._multiply = torch.ops.quantized.linear_dynamic_fp16.op
        self.packed = torch.ops.quantized.linear_prepack_fp16(*self._joined())
        self.weights = []

    def pack_in_8_bits(self) -> None:
        self._multiply = lambda inputs, product: product(inputs)
        self.packed = Int8Product(*self._joined())
        self.weights = []

    def _joined(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        biases = [bias for bias in self.biases if bias is not None]
        weight = torch.cat(self.weights) if len(self.weights) > 1 else self.weights[0]
        return weight, torch.cat(biases) if biases else None


class WeightPacker:
    """Packs a network's layers a few at a time: all of them take longer than loading it did."""

    def __init__(self, model: Model, settings: Settings) -> None:
        network = model.network
        applies = (
            not (settings.int8_arithmetic and _pack_in_8_bits(network))
            and settings.narrow_weights
            and is_float32_on_cpu(network)
            and (isinstance(model, EncoderDecoder) or suits_fast_path(network, model.family))
            and _has_kernel()
        )
        # Swapped now, so that code which needs a layer's `weight` fails at start-up and not later.
        self.pending = sorted(_swap_linears(network) if applies else [], key=lambda layer: -layer.size)
        self._owed_seconds = 0.0

    def pack_some(self) -> None:
        """One layer for each core. They are alike in size, so the threads end together."""
        count = torch.get_num_threads()
        try:
            layers = [layer for layer in self.pending[-count:] if layer.loses_nothing()]
            with ThreadPoolExecutor(count) as pool:
                list(pool.map(Fp16Linear.pack, layers))
        except (MemoryError, RuntimeError):  # no room, or the process is ending
            logger.debug("The remaining weights stay in float32.", exc_info=True)
            count = len(self.pending)
        del self.pending[-count:]

    def pack_for(self, seconds: float) -> None:
        """What one call overruns is taken from the next."""
        self._owed_seconds += seconds
        while self.pending and self._owed_seconds > 0:
            began = time.monotonic()
            self.pack_some()
            self._owed_seconds -= time.monotonic() - began


def _pack_in_8_bits(network: nn.Module) -> bool:
    """Pack every layer now, since results change with it."""
    if not is_float32_on_cpu(network):
        logger.warning("MMHANDLERS_INT8_ARITHMETIC is ignored: it is for a CPU, in float32.")
        return False
    try:
        overflows()
    except (AttributeError, RuntimeError):
        raise StartupError(
            "This CPU or torch build has no 8-bit kernel. Unset MMHANDLERS_INT8_ARITHMETIC."
        ) from None
    for layer in _swap_linears(network):
        layer.pack_in_8_bits()
    return True


def _has_kernel() -> bool:
    try:
        probe = Fp16Linear(nn.Linear(1, 1))
        probe.pack()
        probe(torch.zeros(1, 1))
    except (AttributeError, RuntimeError):
        logger.info("This CPU or torch build has no 16-bit weight kernel; weights stay in float32.")
        return False
    return True


def _swap_linears(network: nn.Module) -> list[Fp16Linear]:
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            # An adapter reads the weights of the layer that it wraps, and its own.
            if type(child) is nn.Linear and name != "base_layer" and not isinstance(parent, nn.ModuleDict):
                setattr(parent, name, Fp16Linear(child))
    return [layer for layer in network.modules() if isinstance(layer, Fp16Linear)]


def _fits_float16(weight: torch.Tensor) -> bool:
    blocks = weight.flatten().split(2**18)  # small enough to stay in the processor's cache
    lost = sum(float(torch.dist(block, block.half().float())) ** 2 for block in blocks)
    return lost**0.5 <= TOLERANCE * float(weight.norm())
