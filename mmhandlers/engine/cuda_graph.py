"""The decode step at a few fixed shapes, each recorded at start-up as a CUDA graph and never again.

At small sizes a GPU finishes each kernel before Python can launch the next; a replay launches them all.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

MOST_ROWS = 256  # beyond this the launches no longer count
# Without the paged kernel a graph also has a width, so there are fewer counts of rows.
NARROWEST, MOST_GATHERED_ROWS, MOST_GATHERED_TOKENS = 512, 32, 2**16


class Shape(NamedTuple):
    rows: int
    width: int  # tokens in the longest row


def graph_shapes(most_rows: int, context: int, has_paged_kernel: bool) -> list[Shape]:
    """Smallest first."""
    if has_paged_kernel:
        top = min(most_rows, MOST_ROWS)
        return [
            Shape(rows, context) for rows in (1, 2, 4, *range(8, 128, 8), *range(128, top, 32)) if rows < top
        ] + [Shape(top, context)]
    return [
        Shape(rows, width)
        for rows in _doubling(1, min(most_rows, MOST_GATHERED_ROWS))
        for width in _doubling(NARROWEST, context)
        if rows * width <= MOST_GATHERED_TOKENS
    ]


def _doubling(first: int, last: int) -> list[int]:
    return [first << shift for shift in range(last.bit_length()) if first << shift < last] + [last]


class DecodeGraphs:
    """They share their input buffer and their memory, so an output is good until the next replay."""

    def __init__(self, inputs: torch.Tensor) -> None:
        self.inputs = inputs
        self._graphs: dict[Shape, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def record(self, shape: Shape, step: Callable[[torch.Tensor, int, int], torch.Tensor]) -> None:
        """Record the largest first: the others then fit into its memory."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step(
                self.inputs, *shape
            )  # libraries set themselves up on a first run, which must not be recorded
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        # After a failed capture, torch.cuda.graph does not give the usual stream back.
        with (
            torch.cuda.stream(self._stream),
            torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"),
        ):
            output = step(self.inputs, *shape)
        self._graphs = dict(
            sorted([*self._graphs.items(), (shape, (graph, output))], key=lambda pair: pair[0])
        )

    def shape_for(self, rows: int, width: int) -> Shape | None:
        return next((shape for shape in self._graphs if rows <= shape.rows and width <= shape.width), None)

    def most_rows(self, width: int) -> int:
        return max((shape.rows for shape in self._graphs if width <= shape.width), default=0)

    def replay(self, shape: Shape) -> torch.Tensor:
        graph, output = self._graphs[shape]
        graph.replay()
        return output
