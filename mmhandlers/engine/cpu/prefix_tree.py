"""Attention states of earlier prompts, in a tree, so that a shared opening is computed and kept once."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch

from mmhandlers.media.cache import ENTRY_BYTES

Key = Hashable
TOKEN_AXIS = 3  # a state is [layers, 2, heads, tokens, size]


@dataclass(eq=False)
class _Run:
    """Tokens that follow their parent's, with no fork between them."""

    keys: list[Key]
    state: torch.Tensor
    siblings: dict[Key, "_Run"]  # where it hangs
    children: dict[Key, "_Run"] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return self.state.nbytes + ENTRY_BYTES


class PrefixTree:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.nbytes = 0
        self._roots: dict[Key, _Run] = {}
        self._by_age: OrderedDict[_Run, None] = OrderedDict()  # a parent is always younger than its children

    def known(self, keys: Sequence[Key]) -> int:
        """How many of the opening tokens are cached."""
        return sum(count for _, count in self._path(keys))

    def states(self, keys: Sequence[Key]) -> list[torch.Tensor]:
        """Those of the known opening, in pieces that outlive their eviction."""
        return [run.state.narrow(TOKEN_AXIS, 0, count) for run, count in self._path(keys)]

    def add(self, keys: list[Key], state: torch.Tensor) -> None:
        token_bytes = state.nbytes // state.shape[TOKEN_AXIS]
        keys = keys[: self.capacity // 2 // token_bytes]  # one long prompt must not push out all the others
        path = self._path(keys)
        runs, start = [run for run, _ in path], sum(count for _, count in path)
        if start < len(keys):
            if path and path[-1][1] < len(runs[-1].keys):
                self._fork(*path[-1])
            siblings = runs[-1].children if runs else self._roots
            runs.append(
                self._hang(keys[start:], state.narrow(TOKEN_AXIS, start, len(keys) - start), siblings)
            )
        for run in reversed(runs):
            self._by_age.move_to_end(run)
        while self.nbytes > self.capacity:
            oldest, _ = self._by_age.popitem(last=False)
            del oldest.siblings[oldest.keys[0]]
            self.nbytes -= oldest.nbytes

    def clear(self) -> None:
        for run in self._by_age:
            run.siblings.clear()  # or the cycle would hold its tensors until the collector runs
        self._by_age.clear()
        self.nbytes = 0

    def _path(self, keys: Sequence[Key]) -> list[tuple[_Run, int]]:
        """The runs that `keys` opens with, and how much of each."""
        path, start, choices = [], 0, self._roots
        while start < len(keys) and (run := choices.get(keys[start])):
            count = _shared(run.keys, keys[start : start + len(run.keys)])
            path.append((run, count))
            if count < len(run.keys):
                break
            start, choices = start + count, run.children
        return path

    def _hang(self, keys: list[Key], state: torch.Tensor, siblings: dict[Key, _Run]) -> _Run:
        run = siblings[keys[0]] = _Run(keys, state.clone(memory_format=torch.contiguous_format), siblings)
        self._by_age[run] = None
        self.nbytes += run.nbytes
        return run

    def _fork(self, run: _Run, count: int) -> None:
        """Leave `run` its first `count` tokens, and give the rest to a child."""
        head, tail = run.state.split([count, len(run.keys) - count], TOKEN_AXIS)
        head = head.clone(memory_format=torch.contiguous_format)
        children: dict[Key, _Run] = {}
        self._hang(run.keys[count:], tail, children).children = run.children
        self.nbytes -= tail.nbytes
        run.keys, run.state, run.children = run.keys[:count], head, children


def _shared(first: Sequence[Key], second: Sequence[Key]) -> int:
    if first == second:
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
