"""When each token was spoken, by where the alignment heads looked as they chose it."""

import numpy as np
import torch
from torch.nn.functional import avg_pool1d

SMOOTHING = 5  # frames


def attention_to_frames(queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """Score [tokens, frames] from queries of [heads, tokens, size] and keys of [heads, frames, size]."""
    weights = (queries.float() @ keys.float().mT).mul_(queries.shape[-1] ** -0.5).softmax(dim=-1)
    weights = weights - weights.mean(dim=1, keepdim=True)
    scores = weights.mul_(weights.square().mean(dim=1, keepdim=True).add_(1e-20).rsqrt_()).mean(dim=0)
    return avg_pool1d(scores, SMOOTHING, 1, SMOOTHING // 2)


def token_edges(scores: np.ndarray) -> list[int]:
    """Share the frames among the tokens, in order, for the highest total. Gives each start, then the end."""
    totals = np.pad(np.nan_to_num(scores).cumsum(axis=1), ((0, 0), (1, 0)))
    best, by_start = totals[0], []  # the best total with the latest token ending at each frame
    for own in totals[1:]:
        by_start.append(best - own)
        best = own + np.maximum.accumulate(by_start[-1])
    edges = [scores.shape[1]]
    for gains in reversed(by_start):
        edges.append(int(gains[: edges[-1] + 1].argmax()))
    return [0, *reversed(edges)]
