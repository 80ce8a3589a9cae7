"""Plans over a pool of pages: [layers, 2, slots, key heads, size], where a page is 16 slots in a row."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np
import torch

from mmhandlers.engine.attention.varlen import Lengths
from mmhandlers.engine.kernels import twins
from mmhandlers.engine.kernels.table import Kernels
from mmhandlers.engine.kv_cache import PageTable
from mmhandlers.engine.prefix_cache import PAGE
from mmhandlers.engine.sequence import Chunk

GATHERED_TOKENS = 32_768  # copied out of the pool at once: many prompts can share one long opening


class PagedPlan(ABC):
    def __init__(self, pool: torch.Tensor, slots: torch.Tensor, kernels: Kernels) -> None:
        self.pool = pool
        self.slots = slots  # where each token of the pass is stored
        self.kernels = kernels

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        self.pool[layer].index_copy_(1, self.slots, torch.cat([key.transpose(1, 2), value.transpose(1, 2)]))
        return self.read(layer, query[0].transpose(0, 1).contiguous(), scale)[None]

    @abstractmethod
    def read(self, layer: int, query: torch.Tensor, scale: float) -> torch.Tensor:
        """Attend to what is stored. [tokens, heads, size] in and out."""


class PagedPrefill(PagedPlan):
    def __init__(
        self,
        pool: torch.Tensor,
        chunks: list[Chunk],
        tables: list[PageTable],
        kernels: Kernels,
        upload: Callable[[np.ndarray], torch.Tensor],
    ) -> None:
        slots = [
            (np.array(table.pages)[:, None] * PAGE + np.arange(PAGE)).ravel()[: chunk.stop]
            for chunk, table in zip(chunks, tables, strict=True)
        ]
        new = [own[chunk.start :] for own, chunk in zip(slots, chunks, strict=True)]
        super().__init__(pool, upload(np.concatenate(new)), kernels)
        self._groups = [
            (
                upload(np.concatenate(slots[group])),
                Lengths.of([len(each) for each in new[group]], [len(each) for each in slots[group]], upload),
            )
            for group in _groups([chunk.stop for chunk in chunks])
        ]

    def read(self, layer: int, query: torch.Tensor, scale: float) -> torch.Tensor:
        queries = query.split([sum(lengths.queries) for _, lengths in self._groups])
        outputs = [
            self.kernels.varlen_attention(own, *self.pool[layer].index_select(1, slots), lengths, True, scale)
            for own, (slots, lengths) in zip(queries, self._groups, strict=True)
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
    ) -> None:
        """`tables` is all rows' pages end to end, where each row's begin, and each row's length.

        No row is longer than `width`, which matters only without the paged kernel.
        """
        super().__init__(pool, slots, kernels)
        self._tables = tables
        if kernels.paged_attention is None:  # the same in every layer
            self._gathered = twins.gathered_slots(*tables, width, pool.dtype)

    def read(self, layer: int, query: torch.Tensor, scale: float) -> torch.Tensor:
        if self.kernels.paged_attention is None:
            return twins.gathered_attention(query, self.pool[layer], *self._gathered, scale)
        return self.kernels.paged_attention(query, self.pool[layer], *self._tables, scale)


def _groups(lengths: list[int]) -> Iterator[slice]:
    first, tokens = 0, 0
    for index, length in enumerate(lengths):
        if tokens and tokens + length > GATHERED_TOKENS:
            yield slice(first, index)
            first, tokens = index, 0
        tokens += length
    yield slice(first, None)
