"""A cache bounded in bytes, and how the cache budget is shared."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, Literal, TypeVar

from mmhandlers.settings import MB, Settings

USUAL_BYTES = 1_024 * MB
GPU_SHARE = 1 / 4  # of the free memory: one token of a 7B model takes up to half a megabyte
SHARES = {"images": 0.25, "features": 0.25, "prefixes": 0.5}
ENTRY_BYTES = 1_000  # keys and bookkeeping, so that tiny entries are bounded too

V = TypeVar("V")


def cache_bytes(
    settings: Settings, use: Literal["images", "features", "prefixes"], free_on_gpu: int = 0
) -> int:
    usual = max(USUAL_BYTES, free_on_gpu * GPU_SHARE)
    return int((usual if settings.cache_mb is None else settings.cache_mb * MB) * SHARES[use])


class ByteCache(Generic[V]):
    """Forgets what was used longest ago. Safe to share between threads."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.nbytes = 0
        self._entries: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: V, nbytes: int) -> None:
        nbytes += ENTRY_BYTES
        with self._lock:
            if key in self._entries or nbytes > self.capacity:
                return
            self._entries[key] = (value, nbytes)
            self.nbytes += nbytes
            while self.nbytes > self.capacity:
                self.nbytes -= self._entries.popitem(last=False)[1][1]

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.nbytes = 0
