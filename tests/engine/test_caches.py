import random

import pytest
import torch

from mmhandlers.engine.cpu.prefix_tree import PrefixTree
from mmhandlers.media.cache import ENTRY_BYTES, ByteCache


def state_of(keys):
    """Each token's state depends on all the tokens before it, as in a model."""
    values = [float(hash(tuple(keys[: end + 1])) % 9973) for end in range(len(keys))]
    return torch.tensor(values)[None, None, None, :, None].expand(1, 2, 1, -1, 25)


@pytest.mark.parametrize("capacity", [0, 12_000, 10**8])
@pytest.mark.parametrize("seed", range(5))
def test_the_prefix_tree_returns_what_was_stored_within_its_budget(seed, capacity):
    rng, cache, stored = random.Random(seed), PrefixTree(capacity), set()
    for _ in range(200):
        keys = [rng.choice([1, 1, 2, 3]) for _ in range(rng.randint(1, 12))]
        known, longest = cache.known(keys), sum(tuple(keys[: end + 1]) in stored for end in range(len(keys)))
        assert known == longest if capacity == 10**8 else known <= longest
        found = torch.cat([state_of(keys)[..., :0, :], *cache.states(keys)], dim=3)
        assert torch.equal(found, state_of(keys)[..., :known, :])
        cache.add(keys, state_of(keys))
        stored |= {tuple(keys[: end + 1]) for end in range(len(keys))}
        assert (
            cache.nbytes
            == sum(run.state.untyped_storage().nbytes() + ENTRY_BYTES for run in cache._by_age)
            <= capacity
        )
        assert not any(child not in cache._by_age for run in cache._by_age for child in run.children.values())


def test_the_byte_cache_forgets_what_was_used_longest_ago():
    cache = ByteCache(2 * (100 + ENTRY_BYTES))
    cache.put("a", 1, 100)
    cache.put("b", 2, 100)
    cache.get("a")
    cache.put("c", 3, 100)
    cache.put("huge", 4, 10**6)
    assert [cache.get(key) for key in ("a", "b", "c", "huge")] == [1, None, 3, None]
