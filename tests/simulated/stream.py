"""Copies to and from pinned memory, which end only when the host waits for them."""

from collections import deque

import torch

from tests.simulated.marks import card_of, spoil


class Stream:
    """Everything else runs at once, in order."""

    def __init__(self, gpu):
        self.gpu = gpu
        self.queued = 0
        self._copies = deque()

    def wait_stream(self, other):
        """There is only one."""

    def synchronize(self):
        self.gpu.note("sync")

    def pin(self, tensor):
        tensor.untyped_storage().pinned = True
        return tensor

    def copy(self, target, source):
        self.gpu.note("launch")
        self.queued += 1
        is_download = card_of(target) is None
        self._copies.append(
            (self.queued, target if is_download else None, None if is_download else source, source.clone())
        )
        if is_download:
            spoil(target.untyped_storage())
            return target
        return target.copy_(source)

    def finish(self, until=None):
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            while self._copies and (until is None or self._copies[0][0] <= until):
                _, target, source, values = self._copies.popleft()
                if target is not None:
                    target.copy_(values)
                elif source.numpy().tobytes() != values.numpy().tobytes():
                    raise RuntimeError("pinned memory was written again before its copy to the GPU had ended")


class Event:
    gpu = None
    _recorded = 0

    def record(self):
        self._recorded = self.gpu.stream.queued

    def synchronize(self):
        self.gpu.note("sync", until=self._recorded)
