"""Estimate the GPU memory that a model needs, and choose hardware for it."""

from dataclasses import dataclass

from mmhandlers.checkpoint.loading import WEIGHTS_SHARE_OF_GPU
from mmhandlers.checkpoint.quantization import BYTES_PER_WEIGHT
from mmhandlers.settings import Settings

GB = 1e9
CUDA_CONTEXT_GB = 1


@dataclass(frozen=True)
class Gpu:
    instance_type: str
    instance_size: str
    gigabytes: int
    has_bfloat16: bool = True


GPUS = (
    Gpu("nvidia-t4", "x1", 16, has_bfloat16=False),
    Gpu("nvidia-l4", "x1", 24),
    Gpu("nvidia-l40s", "x1", 48),
    Gpu("nvidia-a100", "x1", 80),
    Gpu("nvidia-a100", "x2", 160),
    Gpu("nvidia-a100", "x4", 320),
    Gpu("nvidia-a100", "x8", 640),
)


def weights_gb(parameters: int, unquantized: int, settings: Settings) -> float:
    """The size of the weights on a GPU. `unquantized` of them keep their width under `quantize`."""
    width = 4 if settings.dtype == "float32" else 2
    return (
        unquantized * width + (parameters - unquantized) * BYTES_PER_WEIGHT.get(settings.quantize, width)
    ) / GB


def needed_gb(weights: float) -> float:
    return weights / WEIGHTS_SHARE_OF_GPU + CUDA_CONTEXT_GB


def smallest_gpu(gigabytes: float, needs_bfloat16: bool) -> Gpu | None:
    return next(
        (gpu for gpu in GPUS if gpu.gigabytes >= gigabytes and gpu.has_bfloat16 >= needs_bfloat16), None
    )
