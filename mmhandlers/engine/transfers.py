"""Copies between the host and the device."""

from collections.abc import Callable

import numpy as np
import torch

Download = Callable[[], list[np.ndarray]]  # waits until the values have arrived


class Transfers:
    """Each copy waits for all that the device was given before it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def upload(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self.device)

    def upload_into(self, target: torch.Tensor, values: np.ndarray) -> None:
        """Into the front of `target`."""
        target[: len(values)].copy_(torch.from_numpy(values))

    def download(self, tensors: list[torch.Tensor]) -> Download:
        values = [tensor.cpu().numpy() for tensor in tensors]
        return lambda: values


class PinnedTransfers(Transfers):
    """Copies take their place in the GPU's queue, and the host goes on.

    torch's allocator of pinned memory does not hand out a buffer again until its copy is done.
    """

    def upload(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).pin_memory().to(self.device, non_blocking=True)

    def upload_into(self, target: torch.Tensor, values: np.ndarray) -> None:
        target[: len(values)].copy_(torch.from_numpy(values).pin_memory(), non_blocking=True)

    def download(self, tensors: list[torch.Tensor]) -> Download:
        buffers = [
            torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
            for tensor in tensors
        ]
        arrived = torch.cuda.Event()
        arrived.record()

        def wait() -> list[np.ndarray]:
            arrived.synchronize()
            return [buffer.numpy() for buffer in buffers]

        return wait
