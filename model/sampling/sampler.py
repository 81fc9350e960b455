"""From logits to a token, one sequence at a time, so that no batch can change a draw."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from corelm.configs.sampling import SamplingParams
from corelm.model.sampling.scores import Floats, Ids, best_indices

MOST_CANDIDATES = 128  # past this, the full head is as quick as a search


class Sampler:
    """One sequence's choice of tokens.

    Noise is a pure function of seed, choice, position and token id, and ties go to the lower id,
    so any list of candidates that holds the possible winners gives the same token.
    """

    def __init__(self, params: SamplingParams, prompt: Sequence[int], seed: int, choice: int):
        self.params = params
        self._stream = _mix(_mix(np.array([seed % 2**64], np.uint64)) + np.uint64(choice))
        self._output_counts: Counter[int] = Counter()
        self._repeated = set(prompt) if params.repetition_penalty != 1 else set()

    @cached_property
    def _bias(self) -> tuple[Ids, Floats]:
        """Made on first use, so that only running sequences hold a copy."""
        bias = self.params.logit_bias or {}
        return np.array([*bias], int), np.array([*bias.values()], np.float32)

    @property
    def raised_tokens(self) -> list[int]:
        return [token for token, bias in (self.params.logit_bias or {}).items() if bias > 0]

    def candidates(self, ahead: int = 0) -> int:
        """How many of the best logits `sample` needs after `ahead` more tokens, or 0 for all."""
        params = self.params
        best = 1 if params.greedy else params.top_k
        penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty - 1
        _, biases = self._bias
        if best < 1 or params.logprobs is not None or min(penalties) < 0 or (biases > 0).any():
            return 0
        # Each penalised token can fall out of the best, and let one more in.
        needed = best + len(self._repeated or self._output_counts) + len(biases)
        needed += ahead if any(penalties) else 0
        return needed if needed <= MOST_CANDIDATES else 0

    def sample(self, logits: Floats, ids: Ids, position: int) -> int:
        """`ids` rise, and name the logits. Call `accept` with the token that is kept."""
        params = self.params
        logits = self._penalize(logits, ids)
        if params.greedy:
            return int(ids[logits.argmax()])
        if 0 < params.top_k < len(ids):
            kept = best_indices(logits, params.top_k)
            logits, ids = logits[kept], ids[kept]
        logits = (logits - logits.max()) / np.float32(params.temperature)
        if params.min_p > 0:
            kept = np.flatnonzero(logits >= np.log(params.min_p))
            logits, ids = logits[kept], ids[kept]
        if params.top_p < 1:
            mass = np.exp(np.sort(logits)[::-1]).cumsum(dtype=np.float64)
            kept = best_indices(logits, int(mass.searchsorted(params.top_p * mass[-1])) + 1)
            logits, ids = logits[kept], ids[kept]
        return int(ids[(logits + self._gumbel_noise(ids, position)).argmax()])

    def accept(self, token_id: int) -> None:
        if self.params.repetition_penalty != 1:
            self._repeated.add(token_id)
        if self.params.presence_penalty or self.params.frequency_penalty:
            self._output_counts[token_id] += 1

    def _penalize(self, logits: Floats, ids: Ids) -> Floats:
        params = self.params
        if not (self._repeated or self._output_counts or params.logit_bias):
            return logits
        logits = logits.copy()
        biased, biases = self._bias
        at, found = _locate(ids, biased)
        logits[at] += biases[found]
        at, _ = _locate(ids, list(self._repeated))
        factor = np.float32(params.repetition_penalty)
        logits[at] = np.where(logits[at] > 0, logits[at] / factor, logits[at] * factor)
        at, found = _locate(ids, list(self._output_counts))
        counts = np.array(list(self._output_counts.values()), np.float32)[found]
        logits[at] -= counts * params.frequency_penalty + params.presence_penalty
        return logits

    def _gumbel_noise(self, ids: Ids, position: int) -> NDArray[np.float64]:
        bits = _mix(_mix(self._stream + np.uint64(position)) + ids.astype(np.uint64))
        return -np.log(-np.log(((bits >> np.uint64(12)) + 0.5) * 2.0**-52))


def _locate(ids: Ids, tokens: Sequence[int] | Ids) -> tuple[Ids, NDArray[np.bool_]]:
    """The places in `ids` of the tokens that it holds, and which tokens those are."""
    wanted = np.array(tokens, ids.dtype)
    places = ids.searchsorted(wanted).clip(max=len(ids) - 1)
    found = ids[places] == wanted
    return places[found], found


def _mix(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function, with its published constants."""
    state = (state + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
