"""A graph replays its recorded calls on the recorded memory: what Python decided at capture stays fixed."""

import weakref
from contextlib import contextmanager

import torch

from tests.simulated.marks import card_of, map_over, spoil, tensors_in, thread


class Pool:
    outputs = ()  # of the last replay, which the next may overwrite


class Graph:
    gpu = None

    def __init__(self):
        self.calls, self.own, self.launches = [], [], 0

    @contextmanager
    def capture(self, pool):
        self.gpu.note("capture")
        self.pool, thread.graph = pool, self
        try:
            yield
        finally:  # capturing computes nothing
            thread.graph = None
            with torch._C.DisableTorchFunction():
                for storage in self.own:
                    spoil(storage)

    def owns(self, tensor):
        return any(storage is tensor.untyped_storage() for storage in self.own)

    def record(self, call, args, kwargs, result, fresh, launches):
        self.launches += launches
        self.own += [tensor.untyped_storage() for tensor in fresh]
        self.calls.append((call, map_over(_Address, (args, kwargs)), tensors_in(result) if fresh else []))

    def replay(self):
        self.gpu.note("replay")
        self.gpu.note("replayed", self.launches)
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            for storage in self.pool.outputs if self.pool.outputs is not self.own else ():
                spoil(storage)
            self.pool.outputs = self.own
            for call, inputs, outputs in self.calls:
                args, kwargs = map_over(_Address.read, inputs, _Address)
                for output, value in zip(outputs, tensors_in(call(*args, **kwargs)), strict=False):
                    output.copy_(value)


class _Address:
    """Like a real graph, it does not keep memory alive, and it keeps the value of a CPU scalar."""

    def __init__(self, tensor):
        self.constant = tensor = tensor.clone() if card_of(tensor) is None else tensor
        self.storage, self.dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self.place = (tensor.storage_offset(), tensor.shape, tensor.stride())
        if card_of(tensor) is not None:
            del self.constant

    def read(self):
        if self.storage() is None:
            raise RuntimeError("CUDA error: a graph was replayed after memory that it uses was freed")
        return torch.empty(0, dtype=self.dtype).set_(self.storage(), *self.place)
