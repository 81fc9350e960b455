"""The sampler that a draft model draws with."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from corelm.model.sampling.adjustments import Table
from corelm.model.sampling.sampler import Sampler
from corelm.model.sampling.scores import Floats, Score, Scores

LIKELY_WITHIN = 6  # of the largest logit


class GuessingSampler(Sampler):
    """A sequence's own sampler, with the same noise, as it is if the guesses are right."""

    def __init__(self, own: Sampler, vocab_size: int) -> None:
        self.params = replace(own.params, logprobs=0, prompt_logprobs=0, logit_bias=None)
        self.raised_tokens = [token for token in own.raised_tokens if token < vocab_size]
        self.own, self.vocab_size = own, vocab_size
        self.guesses: list[int] = []

    def candidates(self, ahead: int = 0) -> int:
        return 0

    def draw(self, position: int, ahead: Sequence[int]) -> tuple[tuple[float, ...], Table]:
        settings, table = self.own.draw(position, [*self.guesses, *ahead])
        if len(table):
            table = table[table[:, 0] < self.vocab_size]
        return (*settings[:-1], len(table)), table

    def score(self, logits: Floats, token_id: int, alternatives: int) -> Scores:
        """Among the likely tokens only, and without a rank, which is enough for a confidence."""
        best = logits.max()
        total = np.exp(logits[logits >= best - LIKELY_WITHIN] - best).sum()
        return Scores(Score(token_id, float(logits[token_id] - best - np.log(total)), 0), [])

    def accept(self, token_ids: Sequence[int]) -> None:
        self.guesses += token_ids
