"""logit_bias and penalties, as tables for TokenSampler."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import count

import numpy as np
from numpy.typing import NDArray

from corelm.configs.sampling import SamplingParams
from corelm.model.sampling.bitmask import bitmask

Table = NDArray[np.float32]
NEVER = -1e30  # the bias of a token that the model's own settings suppress


def table_of(tokens: Sequence[int], bias: Sequence[float] | float = 0, factor: float = 1) -> Table:
    table = np.zeros((len(tokens), 4), np.float32)
    table[:, 0], table[:, 1], table[:, 2] = tokens, bias, factor
    return table


NO_ADJUSTMENTS = table_of([])
NO_TABLES = NO_ADJUSTMENTS, NO_ADJUSTMENTS


class Biases:
    """A request's logit_bias. It may name the whole vocabulary, so all its sequences share one."""

    def __init__(
        self, logit_bias: Mapping[int, float], vocab_size: int, suppressed: Sequence[int] = ()
    ) -> None:
        logit_bias = {**logit_bias, **{t: NEVER for t in suppressed if 0 <= t < vocab_size}}
        self.table = table_of([*logit_bias], [*logit_bias.values()])
        raised = [token for token, bias in logit_bias.items() if bias > 0]
        self.raised = bitmask(raised, vocab_size) if raised else None


NO_BIASES = Biases({}, 0)


class Penalties:
    """One sequence's penalties. Counting a token takes the same time at any length."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int]) -> None:
        self.params = params
        repeated = [*set(prompt)] if params.repetition_penalty != 1 else []
        self._places = dict(zip(repeated, count()))
        self._counts: dict[int, int] = {}
        self._rows = table_of(repeated, factor=params.repetition_penalty)

    def __len__(self) -> int:
        return len(self._places)

    def count(self, token: int) -> None:
        self._counts[token] = self._counts.get(token, 0) + 1
        place = self._places.setdefault(token, len(self._places))
        if place == len(self._rows):
            self._rows = np.resize(self._rows, (2 * place + 16, 4))
        self._rows[place] = self._row(token, self._counts[token])

    def table(self, ahead: Sequence[int]) -> Table:
        """As it would be if the tokens `ahead` were counted too."""
        table = self._rows[: len(self)]
        if not ahead:
            return table
        counts = {token: self._counts.get(token, 0) + ahead.count(token) for token in ahead}
        others = np.delete(table, [self._places[t] for t in counts if t in self._places], axis=0)
        rows = [self._row(token, times) for token, times in counts.items()]
        return np.concatenate([others, np.array(rows, np.float32)])

    def _row(self, token: int, times: int) -> tuple[float, ...]:
        params = self.params
        penalty = times * params.frequency_penalty + params.presence_penalty
        return token, 0, params.repetition_penalty, penalty


class Adjustments:
    """One sequence's biases and penalties."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int], biases: Biases) -> None:
        self._params, self._prompt, self._biases = params, prompt, biases
        penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty - 1
        self._penalizes = any(penalties)
        self._raises = min(penalties) < 0 or biases.raised is not None

    @cached_property
    def _penalties(self) -> Penalties:
        """Made on first use, so that only running sequences hold one."""
        return Penalties(self._params, self._prompt)

    def candidates(self, top_k: int, ahead: int) -> int:
        """How many of the best raw logits hold the adjusted `top_k`, or 0 if it takes all."""
        if self._raises:
            return 0
        # A token that is biased or penalized may drop out of the top k, so each needs a spare.
        penalized = len(self._penalties) + ahead if self._penalizes else 0
        return top_k + len(self._biases.table) + penalized

    def tables(self, ahead: Sequence[int]) -> tuple[Table, Table]:
        penalties = self._penalties.table(ahead) if self._penalizes else NO_ADJUSTMENTS
        return self._biases.table, penalties

    def accept(self, token_ids: Sequence[int]) -> None:
        if self._penalizes:
            for token in token_ids:
                self._penalties.count(token)


class StepTable:
    """Joins the tables of a step's draws. A table that several draws use is stored once."""

    def __init__(self) -> None:
        self._tables: list[Table] = []
        self._spans: dict[int, tuple[int, int]] = {}
        self._rows = 0

    def span(self, table: Table) -> tuple[int, int]:
        if len(table) and id(table) not in self._spans:
            self._spans[id(table)] = self._rows, self._rows + len(table)
            self._rows += len(table)
            self._tables.append(table)
        return self._spans.get(id(table), (0, 0))

    def joined(self) -> Table:
        return np.concatenate(self._tables) if self._tables else NO_ADJUSTMENTS
