"""Plans over a pool of pages: [layers, 2, slots, key heads, size], where a page is 16 slots in a row."""

from abc import abstractmethod
from collections.abc import Callable, Iterator

import numpy as np
import torch

from mmhandlers.engine.attention.plan import Plan
from mmhandlers.engine.attention.varlen import Lengths
from mmhandlers.engine.kernels import twins
from mmhandlers.engine.kernels.table import Kernels
from mmhandlers.engine.kv_cache import PageTable
from mmhandlers.engine.prefix_cache import PAGE
from mmhandlers.engine.sequence import Chunk

GATHERED_TOKENS = 32_768  # copied out of the pool at once: many prompts can share one long opening

Upload = Callable[[np.ndarray], torch.Tensor]
Group = tuple[torch.Tensor, Lengths]  # the slots that some runs of queries see, and each run's lengths


class PagedPlan(Plan):
    def __init__(self, pool: torch.Tensor, slots: torch.Tensor, kernels: Kernels, windows: list[int]) -> None:
        self.pool = pool
        self.slots = slots  # where each token of the pass is stored
        self.kernels = kernels
        self.windows = windows

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        self.pool[layer].index_copy_(1, self.slots, torch.cat([key.transpose(1, 2), value.transpose(1, 2)]))
        return self.read(layer, query[0].transpose(0, 1).contiguous(), scale)[None]

    @abstractmethod
    def read(self, layer: int, query: torch.Tensor, scale: float) -> torch.Tensor:
        """Attend to what is stored. [tokens, heads, size] in and out."""


class PagedPrefill(PagedPlan):
    """All tokens attend causally. Those of an image that sees both ways then attend again, up to its end."""

    def __init__(
        self,
        pool: torch.Tensor,
        chunks: list[Chunk],
        tables: list[PageTable],
        kernels: Kernels,
        windows: list[int],
        upload: Upload,
    ) -> None:
        new, causal, two_way, rows, first = [], [], [], [], 0
        for chunk, table in zip(chunks, tables, strict=True):
            slots = (np.array(table.pages)[:, None] * PAGE + np.arange(PAGE)).ravel()[: chunk.stop]
            new.append(slots[chunk.start :])
            causal.append((chunk.size, slots))
            for start, stop in chunk.two_way_runs:
                two_way.append((stop - start, slots[:stop]))
                rows.append(np.arange(start, stop) - chunk.start + first)
            first += chunk.size
        super().__init__(pool, upload(np.concatenate(new)), kernels, windows)
        self._causal, self._two_way = list(_groups(causal, upload)), list(_groups(two_way, upload))
        self._two_way_rows = upload(np.concatenate(rows)) if rows else None

    def read(self, layer: int, query: torch.Tensor, scale: float) -> torch.Tensor:
        output = self._read(layer, query, self._causal, True, scale)
        if (rows := self._two_way_rows) is not None:
            output.index_copy_(0, rows, self._read(layer, query[rows], self._two_way, False, scale))
        return output

    def _read(
        self, layer: int, query: torch.Tensor, groups: list[Group], causal: bool, scale: float
    ) -> torch.Tensor:
        queries, window = query.split([sum(lengths.queries) for _, lengths in groups]), self.windows[layer]
        outputs = [
            self.kernels.varlen_attention(
                own, *self.pool[layer].index_select(1, slots), lengths, causal, scale, window
            )
            for own, (slots, lengths) in zip(queries, groups, strict=True)
        ]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


class PagedDecode(PagedPlan):
    """One token for each row. No shape depends on a value, so it can be recorded in a CUDA graph."""

    def __init__(
        self,
        pool: torch.Tensor,
        slots: torch.Tensor,
        tables: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
        width: int,
        kernels: Kernels,
        windows: list[int],
    ) -> None:
        """`tables` is all rows' pages end to end, where each row's begin, and each row's length.

        No row is longer than `width`, which matters only without the paged kernel.
        """
        super().__init__(pool, slots, kernels, windows)
        self._tables = tables
        if kernels.paged_attention is None:
            self._gathered = {
                window: twins.gathered_slots(*tables, min(width, window), pool.dtype)
                for window in set(windows)
            }

    def read(self, layer: int, query: torch.Tensor, scale: float) -> torch.Tensor:
        window = self.windows[layer]
        if self.kernels.paged_attention is None:
            return twins.gathered_attention(query, self.pool[layer], *self._gathered[window], scale)
        return self.kernels.paged_attention(query, self.pool[layer], *self._tables, scale, window)


def _groups(runs: list[tuple[int, np.ndarray]], upload: Upload) -> Iterator[Group]:
    """Join runs, each a number of queries and the slots that they see, as far as one gather may go."""
    while runs:
        totals = np.cumsum([len(slots) for _, slots in runs])
        count = max(1, int((totals <= GATHERED_TOKENS).sum()))
        queries, slots = map(list, zip(*runs[:count], strict=True))
        yield upload(np.concatenate(slots)), Lengths.of(queries, [len(each) for each in slots], upload)
        runs = runs[count:]
