"""The fast path: no padding, no prefix computed twice, and rows that join and leave between steps."""

import time
from collections import deque
from weakref import WeakKeyDictionary, WeakSet

import torch

from mmhandlers.cache import cache_bytes
from mmhandlers.engine.cpu import attention
from mmhandlers.engine.cpu.kv_cache import Slots
from mmhandlers.engine.cpu.prefix_tree import PrefixTree
from mmhandlers.engine.encoder_cache import Features
from mmhandlers.engine.sequence import Row, advance
from mmhandlers.models.base import Model
from mmhandlers.models.placement import free_on_gpu
from mmhandlers.settings import Settings

WORTH_WAITING = 16  # shared new tokens for which a row waits one step, to find them in the cache
PATIENCE = 1 / 4  # of a request's time that a row may spend standing by for the prompts of others
EXPECTED_ANSWER = 512  # tokens that a new row is assumed to need, when its limit is higher


class PackedRunner:
    def __init__(self, model: Model, slots: Slots, batch_bytes: int, settings: Settings) -> None:
        attention.register()
        self.model = model
        self.slots = slots
        self.decoder = slots.decoder
        self.batch_bytes = batch_bytes
        self.batch_tokens = settings.batch_tokens
        free = free_on_gpu(model.network.device)
        self.prefixes = PrefixTree(cache_bytes(settings, "prefixes", free))
        self.features = Features(self.decoder, cache_bytes(settings, "features", free), settings.batch_tokens)
        self.active: list[Row] = []  # row i has slot i
        self._has_waited: WeakSet[Row] = WeakSet()
        self.patience = settings.request_timeout * PATIENCE
        self._prefill_seconds = 0.0
        self._admitted_at: WeakKeyDictionary[Row, float] = WeakKeyDictionary()  # by that clock

    def step(self, waiting: deque[Row], most_rows: int) -> None:
        """Start the waiting rows that fit; if there are none, give each running row one token."""
        running = len(self.active)
        # Or a long document could reach its deadline with every page begun and none done.
        is_overdue = any(
            self._prefill_seconds - self._admitted_at[row] > self.patience for row in self.active
        )
        known = [] if is_overdue else self._admit(waiting, most_rows)
        if known:
            began = time.monotonic()
            self._prefill(running, known)
            self._prefill_seconds += time.monotonic() - began
        else:
            self._make_room(waiting)
            self._decode()
        self._let_go()

    def reset(self) -> None:
        self.active = []
        self.slots.release()
        self.prefixes.clear()
        self.features.cache.clear()

    def _admit(self, waiting: deque[Row], most_rows: int) -> list[int]:
        """Returns how many tokens are cached of each row that it adds to `active`."""
        known: list[int] = []
        tokens, openings = 0, set()
        lengths = [_expected_length(row) for row in self.active] if waiting else []
        for row in list(waiting):
            length = _expected_length(row)
            if len(lengths) >= most_rows or (
                lengths and self._bytes(row, [*lengths, length]) > self.batch_bytes
            ):
                break
            keys = row.layout.keys
            cached = self.prefixes.known(keys[:-1])  # the last token is always run, for its output
            if known and tokens + len(keys) - cached > self.batch_tokens:
                break
            opening = tuple(keys[: cached + WORTH_WAITING])
            if opening in openings and self.prefixes.capacity and row not in self._has_waited:
                self._has_waited.add(row)
                continue
            openings.add(opening)
            waiting.remove(row)
            self.active.append(row)
            lengths.append(length)
            known.append(cached)
            self._admitted_at[row] = self._prefill_seconds
            tokens += len(keys) - cached
            if not self.features.batch_tokens and any(each.places[-1] >= cached for each in row.layout.media):
                break  # where media are encoded one by one, a larger group only delays its first answer
        return known

    def _bytes(self, row: Row, lengths: list[int]) -> int:
        """What rows of this one's kind take, at these lengths."""
        if row.prompt.sampling is None:
            return sum(lengths) * self.slots.token_bytes
        return self.slots.bytes_for(len(lengths), max(lengths))

    def _prefill(self, running: int, known: list[int]) -> None:
        rows = self.active[running:]
        layouts = [row.layout for row in rows]
        inputs = self.features.embeddings(layouts, known, lambda: any(row.still_wanted() for row in rows))
        if inputs is None:
            del self.active[running:]
            return
        states = self._states(running)
        for state, layout, count in zip(states, layouts, known, strict=True):
            self.prefixes.copy_into(state, layout.keys[:count])
        positions = torch.cat(
            [layout.positions[..., count:] for layout, count in zip(layouts, known, strict=True)], -1
        )
        plan = attention.Prefill(states, known)
        hidden = self.decoder.run(
            inputs[:, None], positions[..., None, :].to(inputs.device), attention.NAME, plan=plan
        )
        last = hidden[0, torch.tensor(plan.counts).cumsum(0) - 1]
        for state, layout, is_finite in zip(
            states, layouts, last.isfinite().all(dim=1).tolist(), strict=True
        ):
            if is_finite:
                self.prefixes.add(layout.keys, state)
        if rows[0].prompt.sampling is None:
            for row, vector in zip(rows, self.model.pool(last).cpu(), strict=True):
                row.accept_vector(vector)
        else:
            advance(rows, self.decoder.logits(last))

    def _states(self, running: int) -> list[torch.Tensor]:
        """Where the new rows' keys and values go. An embedding has no next step, and needs no slot."""
        rows = self.active[running:]
        if rows[0].prompt.sampling is None:
            return [self.slots.blank(1, row.prompt.length)[:, :, 0] for row in rows]
        self.slots.reserve(len(self.active), self._longest(), running)
        return [self.slots.take(slot)[..., : row.prompt.length, :] for slot, row in enumerate(rows, running)]

    def _longest(self) -> int:
        return max(row.prompt.length + len(row.tokens) for row in self.active)

    def _make_room(self, waiting: deque[Row]) -> None:
        """When answers outgrow the memory budget, the last rows start again later."""
        while (
            len(self.active) > 1
            and self.slots.bytes_for(len(self.active), self._longest()) > self.batch_bytes
        ):
            waiting.appendleft(self.active.pop())
            waiting[0].restart()
        self.slots.reserve(len(self.active), self._longest(), len(self.active))

    def _decode(self) -> None:
        rows = [
            (
                row.tokens[-1],
                row.layout.next_position + len(row.tokens) - 1,
                row.prompt.length + len(row.tokens) - 1,
            )
            for row in self.active
        ]
        advance(self.active, self.slots.step(rows))

    def _let_go(self) -> None:
        for slot in reversed(range(len(self.active))):
            row = self.active[slot]
            if not row.done:
                continue
            if len(row.tokens) > 1 and not row.future.exception():  # a next turn will open with this answer
                self.prefixes.add([*row.layout.keys, *row.tokens[:-1]], self.slots.states[:, :, slot])
            last = self.active.pop()
            if last is not row:
                self.active[slot] = last
                self.slots.move(len(self.active), slot)
        if not self.active:
            self.slots.rest()


def _expected_length(row: Row) -> int:
    limit = row.prompt.sampling.max_new_tokens if row.prompt.sampling else 0
    return row.prompt.length + max(len(row.tokens), row.reached, min(limit, EXPECTED_ANSWER))
