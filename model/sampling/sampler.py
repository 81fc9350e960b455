"""One sequence's sampling state, and the inputs that it gives the sampler op for each token."""

from collections.abc import Sequence
from functools import cached_property

from corelm.configs.sampling import SamplingParams
from corelm.model.sampling.adjustments import NO_ADJUSTMENTS, NO_BIASES, Biases, Penalties, Table
from corelm.model.sampling.scores import Logits, Scores
from corelm.ops.sampler import mix

MOST_CANDIDATES = 128  # past this, the full head is as quick as a search


class Sampler:
    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        seed: int,
        choice: int,
        biases: Biases = NO_BIASES,
    ) -> None:
        self.params, self._prompt, self.biases = params, prompt, biases
        stream = divmod(int(mix(mix(seed) + choice)[0]), 2**32)
        top_k = min(max(0, params.top_k), 2**31 - 1)
        rules = (
            (1, 1, 1, 0)
            if params.greedy
            else (params.temperature, top_k, params.top_p, params.min_p)
        )
        self._settings = *rules, *stream  # the first fields of a Draw
        self._top_k = rules[1]
        penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty - 1
        self._penalizes = any(penalties)
        has_raised = min(penalties) < 0 or biases.raised is not None
        self._needs_all = params.logprobs is not None or has_raised or not self._top_k

    @cached_property
    def _penalties(self) -> Penalties:
        """Made on first use, so that only running sequences hold one."""
        return Penalties(self.params, self._prompt)

    def candidates(self, ahead: int = 0) -> int:
        """How many of the best logits a draw needs after `ahead` more tokens, or 0 for all."""
        if self._needs_all:
            return 0
        # A token that is biased or penalized may drop out of the top k, so each needs a spare.
        needed = self._top_k + len(self.biases.table)
        needed += len(self._penalties) + ahead if self._penalizes else 0
        return needed if needed <= MOST_CANDIDATES else 0

    def draw(self, position: int, ahead: Sequence[int]) -> tuple[tuple[float, ...], Table, Table]:
        """The settings, biases and penalties of the token at `position`, after those `ahead`."""
        penalties = self._penalties.table(ahead) if self._penalizes else NO_ADJUSTMENTS
        return (*self._settings, position), self.biases.table, penalties

    def score(self, logits: Logits, row: int, token_id: int) -> Scores:
        return logits.scores(row, token_id, self.params.logprobs or 0, ())

    def accept(self, token_ids: Sequence[int]) -> None:
        if self._penalizes:
            for token in token_ids:
                self._penalties.count(token)
