"""Which implementation of each operation is in use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mmhandlers.engine.attention.varlen import serial_attention
from mmhandlers.engine.kernels import delta_twin, twins

Kernel = Callable[..., Any]


@dataclass(frozen=True)
class Kernels:
    varlen_attention: Kernel = serial_attention
    paged_attention: Kernel | None = None  # without it, each row's pages are gathered
    delta_rule: Kernel = delta_twin.delta_rule
    add_rms_norm: Kernel = twins.add_rms_norm
    rotate_and_store: Kernel = twins.rotate_and_store
    silu_and_multiply: Kernel = twins.silu_and_multiply
