"""Penalties and logit_bias."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from corelm.configs.sampling import SamplingParams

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
