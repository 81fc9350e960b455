"""What one sequence asks of the sampler op at each of its tokens."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from corelm.configs.sampling import SamplingParams
from corelm.ops.sampler import mix

MOST_CANDIDATES = 128  # past this, the full head is as quick as a search
Table = NDArray[np.float32]
NO_ADJUSTMENTS: Table = np.empty((0, 4), np.float32)


class Adjustments:
    """TokenSampler's table for one sequence. Counting a token takes the same time at any length."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int]) -> None:
        self.params = params
        repeated = set(prompt) if params.repetition_penalty != 1 else set()
        biases = params.logit_bias or {}
        self._places = {token: place for place, token in enumerate({*repeated, *biases})}
        self._counts: dict[int, int] = {}
        rows = [self._row(token, token in repeated, 0) for token in self._places]
        self._rows = np.array(rows, np.float32).reshape(-1, 4)

    def __len__(self) -> int:
        return len(self._places)

    def count(self, token: int) -> None:
        self._counts[token] = self._counts.get(token, 0) + 1
        place = self._places.setdefault(token, len(self._places))
        if place == len(self._rows):
            self._rows = np.resize(self._rows, (2 * place + 16, 4))
        self._rows[place] = self._row(token, True, self._counts[token])

    def table(self, ahead: Sequence[int]) -> Table:
        """As it would be if the tokens `ahead` were counted too."""
        table = self._rows[: len(self)]
        if not ahead:
            return table
        counts = {token: self._counts.get(token, 0) + ahead.count(token) for token in ahead}
        others = np.delete(table, [self._places[t] for t in counts if t in self._places], axis=0)
        rows = [self._row(token, True, count) for token, count in counts.items()]
        return np.concatenate([others, np.array(rows, np.float32)])

    def _row(self, token: int, is_repeated: bool, count: int) -> tuple[float, ...]:
        params = self.params
        penalty = count and count * params.frequency_penalty + params.presence_penalty
        factor = params.repetition_penalty if is_repeated else 1
        return token, (params.logit_bias or {}).get(token, 0), factor, penalty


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

    def accept(self, token_ids: Sequence[int]) -> None:
        if self._penalizes:
            for token in token_ids:
                self._adjustments.count(token)
