"""A pretend NVIDIA GPU, so that the CUDA branches run with real numbers on a CPU.

    with SimulatedGpu() as gpu:
        EndpointHandler(folder, device="cuda")(body)
    gpu.count("sync"), gpu.sites("sync"), gpu.peak

It refuses what CUDA refuses: mixed devices, numpy(), a sync or an upload during capture, too much memory, an
operator that the card lacks. New memory holds NaN, and so does pinned memory until its copy is waited for.
A NaN in multinomial() or a bad index breaks it for good, as it does a real one.

It cannot show speed, kernel rounding, races between streams, fragmentation, or what a library call does
inside. A "launch" is one torch call that writes GPU memory; CUDA may need several kernels for it. A Triton
kernel is one launch, and its plain twin computes it.
"""

import sys
import threading
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from tests.simulated.calls import Calls
from tests.simulated.graphs import Graph, Pool
from tests.simulated.marks import card_named, current_card, thread
from tests.simulated.operators import TRITON_LAUNCHES, as_one_call
from tests.simulated.stream import Event, Stream

CARDS = {"T4": (7, 5), "L4": (8, 9), "H100": (9, 0)}
NOT_CALLERS = (str(Path(torch.__file__).parent), __file__, str(Path(__file__).with_name("simulated")))


class SimulatedGpu(ExitStack):
    """Covers this thread and those started inside the block. Its memory is real, so a card has little."""

    def __init__(self, capability=CARDS["L4"], memory=3 * 10**9, cards=1):
        super().__init__()
        self.capability, self.memory, self.cards = capability, memory, cards
        self.events = Counter()  # by (kind, file:line)
        self.used, self.peak = Counter(), 0
        self.is_broken = False
        self.stream = Stream(self)

    def count(self, kind):
        """Kinds: launch, sync, upload, capture, replay, replayed (launches), and an attention's kernel.

        An upload is from unpinned memory, so it waits too. Kernels: flash, efficient, cudnn, math.
        """
        return self.sites(kind).total()

    def sites(self, kind):
        return Counter({site: count for (each, site), count in list(self.events.items()) if each == kind})

    def __enter__(self):
        from transformers import masking_utils

        from mmhandlers.engine.kernels import delta, delta_twin, layer, paged, twins
        from mmhandlers.hostcompat.masks import WITHOUT_VMAP

        gpu, start = self, threading.Thread.start

        def start_inside(new):  # torch's modes belong to one thread
            def run(work=new.run):
                with Calls(gpu):
                    work()

            new.run = run
            start(new)

        class Generator(torch.Generator):
            def __new__(cls, device="cpu"):
                return super().__new__(cls)

            def __init__(self, device="cpu"):
                self.is_cuda = card_named(device) is not None

        for name in TRITON_LAUNCHES:
            module = next(each for each in (delta, layer, paged) if hasattr(each, name))
            twin = getattr(delta_twin if module is delta else twins, name)
            self.enter_context(mock.patch.object(module, name, as_one_call(twin)))
        self.enter_context(mock.patch.dict(vars(masking_utils), WITHOUT_VMAP))  # its tensors have no storage
        self.enter_context(mock.patch.multiple(torch.cuda, **self._cuda()))
        self.enter_context(mock.patch.object(torch, "Generator", Generator))
        self.enter_context(mock.patch.object(threading.Thread, "start", start_inside))
        torch.backends.cuda.enable_cudnn_sdp(True)  # as in a new process
        self.enter_context(Calls(self))
        return self

    @property
    def capturing(self):
        return getattr(thread, "graph", None)

    def note(self, kind, count=1, until=None):
        frame = sys._getframe()
        while frame.f_code.co_filename.startswith(NOT_CALLERS):
            frame = frame.f_back
        site = f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"
        if self.is_broken:
            raise RuntimeError("CUDA error: device-side assert triggered")
        if kind in ("sync", "upload"):
            if self.capturing:
                raise RuntimeError(f"CUDA error: {kind} not permitted when stream is capturing ({site})")
            self.stream.finish(until)
        self.events[kind, site] += count

    def allocate(self, tensor, card):
        storage = tensor.untyped_storage()
        size = 0 if self.capturing else storage.nbytes()  # a real graph reuses its memory, and ours cannot
        if self.used[card] + size > self.memory:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        storage.card = card
        self.used[card] += size
        self.peak = max(self.peak, self.used[card])
        weakref.finalize(storage, self.used.subtract, {card: size})

    def _cuda(self):
        answers = {"is_available": True, "is_initialized": True, "device_count": self.cards}
        answers |= {"get_device_capability": self.capability, "get_device_name": "Simulated GPU"}
        answers |= {
            "empty_cache": None,
            "get_device_properties": SimpleNamespace(memory_clock_rate=6_251_000, memory_bus_width=192),
            "current_stream": self.stream,
            "stream": nullcontext(),
        }
        return {name: lambda *_, value=value, **__: value for name, value in answers.items()} | {
            "current_device": current_card,
            "device": _on_card,
            "mem_get_info": lambda device="cuda": (self.memory - self.used[card_named(device)], self.memory),
            "memory_allocated": lambda device="cuda": self.used[card_named(device)],
            "memory_reserved": lambda device="cuda": self.used[card_named(device)],
            "max_memory_allocated": lambda *_: self.peak,
            "synchronize": lambda *_: self.note("sync"),
            "is_current_stream_capturing": lambda: self.capturing is not None,
            "graph_pool_handle": Pool,
            # Classes, since libraries name them in annotations.
            "Event": type("Event", (Event,), {"gpu": self}),
            "CUDAGraph": type("CUDAGraph", (Graph,), {"gpu": self}),
            "Stream": type("Stream", (), {"__new__": lambda *_, **__: self.stream}),
            "graph": lambda graph, pool=None, **_: graph.capture(pool or Pool()),
        }


@contextmanager
def _on_card(device):
    usual, thread.card = current_card(), card_named(device)
    try:
        yield
    finally:
        thread.card = usual
