"""What one sequence asks of the sampler op at each of its tokens."""

from collections.abc import Sequence
from functools import cached_property

from corelm.configs.sampling import SamplingParams
from corelm.model.sampling.adjustments import NO_ADJUSTMENTS, Adjustments, Table
from corelm.model.sampling.scores import Floats, Scores, score
from corelm.ops.sampler import mix

MOST_CANDIDATES = 128  # past this, the full head is as quick as a search


class Sampler:
    def __init__(self, params: SamplingParams, prompt: Sequence[int], seed: int, choice: int):
        self.params, self._prompt = params, prompt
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
        self._adjusts = self._penalizes or bool(params.logit_bias)
        self._needs_all = params.logprobs is not None or min(penalties) < 0 or not self._top_k

    @cached_property
    def _adjustments(self) -> Adjustments:
        """Made on first use, so that only running sequences hold one."""
        return Adjustments(self.params, self._prompt)

    @cached_property
    def raised_tokens(self) -> list[int]:
        return [token for token, bias in (self.params.logit_bias or {}).items() if bias > 0]

    def candidates(self, ahead: int = 0) -> int:
        """How many of the best logits a draw needs after `ahead` more tokens, or 0 for all."""
        if self._needs_all or self.raised_tokens:
            return 0
        # Each penalised token can fall out of the best, and let one more in.
        needed = self._top_k + (len(self._adjustments) + ahead if self._adjusts else 0)
        return needed if needed <= MOST_CANDIDATES else 0

    def draw(self, position: int, ahead: Sequence[int]) -> tuple[tuple[float, ...], Table]:
        """The settings and adjustments for the token at `position`, which follows those `ahead`."""
        table = NO_ADJUSTMENTS
        if self._adjusts:
            table = self._adjustments.table(ahead if self._penalizes else ())
        return (*self._settings, position, len(table)), table

    def score(self, logits: Floats, token_id: int, alternatives: int) -> Scores:
        return score(logits, token_id, alternatives)

    def accept(self, token_ids: Sequence[int]) -> None:
        if self._penalizes:
            for token in token_ids:
                self._adjustments.count(token)
