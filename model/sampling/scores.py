"""Ranks logits, and turns them into log-probabilities."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from corelm.model.sampling.bitmask import bitmask
from corelm.ops.vocabulary import NO_MASK, VocabHead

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


class Logits(NamedTuple):
    """A step's logits. They cover the whole vocabulary if any row needs log-probabilities."""

    values: Floats
    hidden: Floats  # the head's input
    head: VocabHead

    @torch.inference_mode()
    def scores(self, row: int, token_id: int, alternatives: int, exact: Iterable[int]) -> Scores:
        """A quantized head only approximates the logits of unlikely tokens, except those in
        `exact`. If an approximate one would be reported, the head runs again."""
        head, values, required = self.head, self.values[row], set(exact)
        while True:
            scores = score(values, token_id, alternatives)
            reported = scores.chosen, *scores.top
            rough = {s.token_id for s in reported if s.rank >= _rough_from(head)}
            if rough <= required:
                return scores
            required |= rough
            mask = torch.from_numpy(bitmask(required, head.vocab_size))[None]
            values = head(torch.from_numpy(self.hidden[row, None]), 0, NO_MASK, mask)[0][0].numpy()


def _rough_from(head: VocabHead) -> float:
    """The rank from which a logit may not have been rescored.

    At least `least_panels` are rescored, of which a few then fall behind others.
    """
    least = head.rescoring.least_panels
    is_partial = head.weight.rescores and head.vocab_size > (least - 1) * 32
    return least // 4 if is_partial else math.inf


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
    """The indices of the `count` largest values, in rising order. Ties go to the lower index."""
    if count >= len(values):
        return np.arange(len(values))
    threshold = np.partition(values, -count)[-count]
    chosen = values > threshold
    chosen[np.flatnonzero(values == threshold)[: count - np.count_nonzero(chosen)]] = True
    return np.flatnonzero(chosen)
