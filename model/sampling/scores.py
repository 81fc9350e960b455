"""Ranks logits, and turns them into log-probabilities."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ids = NDArray[np.integer]


class Score(NamedTuple):
    """A token's log-probability under the raw logits. Rank 1 is the most likely."""

    token_id: int
    logprob: float
    rank: int


class Scores(NamedTuple):
    chosen: Score
    top: list[Score]


def score(logits: Floats, token_id: int, alternatives: int) -> Scores:
    """The log-probabilities of one token and of the best few, from a whole row of logits."""
    shifted = logits - logits.max()
    log_total = np.log(np.exp(shifted).sum())
    best = best_indices(logits, alternatives) if alternatives else np.empty(0, int)
    ranked = best[np.argsort(-logits[best], kind="stable")].tolist()
    logit = logits[token_id]
    rank = 1 + np.count_nonzero(logits > logit) + np.count_nonzero(logits[:token_id] == logit)
    return Scores(
        Score(token_id, float(shifted[token_id] - log_total), int(rank)),
        [Score(i, float(shifted[i] - log_total), place + 1) for place, i in enumerate(ranked)],
    )


def best_indices(values: Floats, count: int) -> Ids:
    """The places of the `count` largest values, rising. Ties go to the earlier place."""
    if count >= len(values):
        return np.arange(len(values))
    bar = np.partition(values, -count)[-count]
    chosen = values > bar
    chosen[np.flatnonzero(values == bar)[: count - np.count_nonzero(chosen)]] = True
    return np.flatnonzero(chosen)
