"""The sampler that a draft model draws with."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from corelm.model.sampling.adjustments import NO_BIASES, Table
from corelm.model.sampling.sampler import Sampler
from corelm.model.sampling.scores import Logits, Score, Scores

LIKELY_WITHIN = 6  # of the largest logit


class GuessingSampler(Sampler):
    """Draws as the sequence's own sampler would, with the same noise, if the guesses are right."""

    def __init__(self, own: Sampler, vocab_size: int) -> None:
        self.params = replace(own.params, logprobs=0, prompt_logprobs=0, logit_bias=None)
        self.own, self.vocab_size, self.biases = own, vocab_size, NO_BIASES  # none are rescored
        self.guesses: list[int] = []

    def candidates(self, ahead: int = 0) -> int:
        return 0

    def draw(self, position: int, ahead: Sequence[int]) -> tuple[tuple[float, ...], Table, Table]:
        settings, biases, penalties = self.own.draw(position, [*self.guesses, *ahead])
        return settings, self._known(biases), self._known(penalties)

    def _known(self, table: Table) -> Table:
        """Without the tokens that the draft model lacks."""
        is_known = table[:, 0] < self.vocab_size
        return table if is_known.all() else table[is_known]

    def score(self, logits: Logits, row: int, token_id: int) -> Scores:
        """Among the likely tokens only, and without a rank, which is enough for a confidence."""
        best = (values := logits.values[row]).max()
        total = np.exp(values[values >= best - LIKELY_WITHIN] - best).sum()
        return Scores(Score(token_id, float(values[token_id] - best - np.log(total)), 0), [])

    def accept(self, token_ids: Sequence[int]) -> None:
        self.guesses += token_ids
