"""One sequence's sampling state, and the inputs that it gives the sampler op for each token."""

from collections.abc import Sequence

from corelm.configs.sampling import SamplingParams
from corelm.model.sampling.adjustments import NO_BIASES, NO_TABLES, Adjustments, Biases, Table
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
        self.params, self.biases = params, biases
        stream = divmod(int(mix(mix(seed) + choice)[0]), 2**32)
        top_k = min(max(0, params.top_k), 2**31 - 1)
        rules = (
            (1, 1, 1, 0)
            if params.greedy
            else (params.temperature, top_k, params.top_p, params.min_p)
        )
        self._settings = *rules, *stream  # the first fields of a Draw
        self._top_k = rules[1] if params.logprobs is None else 0
        penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty - 1
        is_adjusted = any(penalties) or len(biases.table)
        self._adjustments = Adjustments(params, prompt, biases) if is_adjusted else None

    def candidates(self, ahead: int = 0) -> int:
        """How many of the best logits a draw needs after `ahead` more tokens, or 0 for all."""
        needed = self._top_k
        if needed and self._adjustments:
            needed = self._adjustments.candidates(needed, ahead)
        return needed if needed <= MOST_CANDIDATES else 0

    def draw(self, position: int, ahead: Sequence[int]) -> tuple[tuple[float, ...], Table, Table]:
        """The settings, biases and penalties of the token at `position`, after those `ahead`."""
        tables = self._adjustments.tables(ahead) if self._adjustments else NO_TABLES
        return (*self._settings, position), *tables

    def score(self, logits: Logits, row: int, token_id: int) -> Scores:
        return logits.scores(row, token_id, self.params.logprobs or 0, ())

    def accept(self, token_ids: Sequence[int]) -> None:
        if self._adjustments:
            self._adjustments.accept(token_ids)
