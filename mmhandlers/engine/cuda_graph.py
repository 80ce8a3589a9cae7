"""The decode step at a few fixed shapes, each recorded once as a CUDA graph.

At small sizes a GPU finishes each kernel before Python can launch the next; a replay launches them all.
"""

from collections.abc import Callable
from typing import Any

import torch

from mmhandlers.engine.cpu.kv_cache import Slots, whole_blocks
from mmhandlers.models.decoder import Decoder

Replay = Callable[[], torch.Tensor]
MOST_GRAPHS = 64


class StaticSlots(Slots):
    """Off CUDA the same padded step runs unrecorded, which is how it is tested without a GPU."""

    def __init__(self, decoder: Decoder, kept_bytes: int) -> None:
        """States of up to `kept_bytes` stay between requests, with the graphs that point into them."""
        super().__init__(decoder)
        self.kept_bytes = kept_bytes
        self._steps: dict[tuple[int, int], tuple[torch.Tensor, Replay]] = {}
        self._recording: dict[str, Any] = {}

    def rows_for(self, rows: int) -> int:
        return 1 << (rows - 1).bit_length()

    def rest(self) -> None:
        if self.states.nbytes > self.kept_bytes:
            self.release()

    def release(self) -> None:
        self._forget_graphs()
        super().release()

    def step(self, rows: list[tuple[int, int, int]]) -> torch.Tensor:
        count = self.rows_for(len(rows))
        # Recording is slow, so widths are few: powers of two, and the capacity.
        longest = whole_blocks(max(length for *_, length in rows) + 1)
        width = min(self.states.shape[4], 1 << (longest - 1).bit_length())
        padded = torch.tensor(rows + [(0, 0, 0)] * (count - len(rows)))  # they write to slots that are free
        if (count, width) not in self._steps:
            if len(self._steps) >= MOST_GRAPHS:
                self._forget_graphs()
            inputs = padded.to(self.states.device, copy=True)
            self._steps[count, width] = (inputs, self._record(lambda: self._forward(inputs, width)))
        buffer, replay = self._steps[count, width]
        buffer.copy_(padded)
        return replay()[: len(rows)]

    def _forget_graphs(self) -> None:
        self._steps.clear()
        self._recording.pop("pool", None)  # a pool cannot be used again once its last graph is gone

    def _record(self, forward: Replay) -> Replay:
        """Running a step twice is harmless: it writes the same values to the same places."""
        if not self.states.is_cuda:
            return forward
        with torch.cuda.device(self.states.device):
            stream = self._recording.setdefault("stream", torch.cuda.Stream())
            self._recording.setdefault("pool", torch.cuda.graph_pool_handle())
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                forward()  # libraries set themselves up on a first run, which must not be recorded
            torch.cuda.current_stream().wait_stream(stream)
            graph = torch.cuda.CUDAGraph()
            # After a failed capture, torch.cuda.graph does not give the usual stream back.
            with (
                torch.cuda.stream(stream),
                torch.cuda.graph(graph, capture_error_mode="thread_local", **self._recording),
            ):
                logits = forward()

        def replay() -> torch.Tensor:
            graph.replay()
            return logits

        return replay
