"""The gated delta rule in torch: a CPU's way, and the plain twin of a GPU's kernel.

At each token a head's memory fades, and what it returns for the key is moved towards the value.
"""

from itertools import pairwise

import torch

BLOCK = 64  # tokens whose updates are solved for together


def delta_rule(
    heads: torch.Tensor,
    decay: torch.Tensor,
    strength: torch.Tensor,
    memories: torch.Tensor,
    slots: torch.Tensor,
    bounds: torch.Tensor | None,
    saves: torch.Tensor | None,
) -> torch.Tensor:
    """Advance the `memories` in `slots`, [slots, heads, size, key size], and read them with the queries.

    `heads` is [tokens, queries + keys + values]; `decay`, a logarithm, and `strength` are [tokens, heads].
    Each slot has the tokens between two `bounds`, or with none, one token. After a token whose entry in
    `saves` is above 0, the memory is also stored in that slot. Returns [tokens, heads, size].
    """
    _, count, size, key_size = memories.shape
    probes, value = heads.float().split([heads.shape[1] - count * size, count * size], 1)
    probes = probes.unflatten(1, (2, -1, 1, key_size))
    probes = probes * (probes.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    query, key = probes.expand(-1, -1, -1, count // probes.shape[2], -1).flatten(2, 3).unbind(1)
    tokens = [query * key_size**-0.5, key, value.unflatten(1, (count, size)), decay[..., None]]
    tokens.append(strength[..., None].float())
    if bounds is None or saves is None:
        return _step(memories, slots, *tokens).to(heads.dtype)
    stores, outputs = saves.tolist(), []
    for slot, (first, stop) in zip(slots.tolist(), pairwise(bounds.tolist()), strict=True):
        cuts = {*range(first, stop, BLOCK), *(at + 1 for at in range(first, stop) if stores[at] > 0), stop}
        for start, end in pairwise(sorted(cuts)):
            outputs.append(_block(memories[slot], *(each[start:end].transpose(0, 1) for each in tokens)))
            if stores[end - 1] > 0:
                memories[stores[end - 1]].copy_(memories[slot])
    return torch.cat(outputs, 1).transpose(0, 1).to(heads.dtype)


def _step(memories: torch.Tensor, slots: torch.Tensor, *tokens: torch.Tensor) -> torch.Tensor:
    if not memories.is_cpu:
        own = memories.index_select(0, slots)
        output = _advance(own.flatten(0, 1), *(each.flatten(0, 1) for each in tokens))
        memories.index_copy_(0, slots, own)
        return output.unflatten(0, own.shape[:2])
    # In place and row by row, so that a memory is read once and then stays in the processor's cache.
    rows = zip(slots.tolist(), *tokens, strict=True)
    return torch.stack([_advance(memories[slot], *own) for slot, *own in rows])


def _advance(memory: torch.Tensor, *token: torch.Tensor) -> torch.Tensor:
    """Take one token, as [heads, ...]."""
    query, key, value, decay, strength = token
    memory *= decay.exp()[..., None]
    read, known = (torch.stack([query, key], 1) @ memory.mT).unbind(1)
    update = (value - known) * strength
    memory.addcmul_(update[..., None], key[:, None])
    return read.addcmul(update, (query * key).sum(-1, keepdim=True))


def _block(memory: torch.Tensor, *tokens: torch.Tensor) -> torch.Tensor:
    """Take several, as [heads, tokens, ...]. Each update depends on those before it: a triangular system."""
    query, key, value, decay, strength = tokens
    faded = decay.cumsum(1)
    between = (faded - faded.mT).tril_().exp_().tril_()
    kept = faded.exp()
    updates = torch.linalg.solve_triangular(
        key @ key.mT * between * strength,
        (value - kept * (key @ memory.mT)) * strength,
        upper=False,
        unitriangular=True,
    )
    output = (query @ key.mT * between) @ updates + kept * (query @ memory.mT)
    memory.mul_(kept[:, -1:]).baddbmm_(updates.mT, key * between[:, -1, :, None])
    return output
