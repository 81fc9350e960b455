"""Learns how often a draft model's guesses are right, by its own confidence in them."""

from bisect import bisect
from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from corelm.configs.sampling import SamplingParams
from corelm.server.engine.sequence import SequenceState

CONFIDENCES = (0.15, 0.3, 0.5, 0.7, 0.9)  # the bounds between buckets
PRIOR_GUESSES = 4


class Guess(NamedTuple):
    token: int
    bucket: tuple[int, bool]

    @classmethod
    def of(cls, token: int, probability: float, params: SamplingParams) -> "Guess":
        return cls(token, (bisect(CONFIDENCES, probability), params.greedy))


class Rate:
    """A mean that starts from a prior worth a few guesses, and later covers the last `window`."""

    def __init__(self, prior: float, window: int) -> None:
        self.value, self._count, self._window = prior, PRIOR_GUESSES, window

    def record(self, is_right: bool) -> None:
        self._count = min(self._count + 1, self._window)
        self.value += (is_right - self.value) / self._count


class Acceptance:
    """Acceptance rates. Guesses left out of a draft count too, once the token is known."""

    def __init__(self) -> None:
        self._overall = Rate(0.8, window=16)
        self._buckets = {
            (level, is_greedy): Rate(0.5 + 0.48 * level / len(CONFIDENCES), window=50)
            for level in range(len(CONFIDENCES) + 1)
            for is_greedy in (False, True)
        }
        self._unjudged: WeakKeyDictionary[SequenceState, tuple[int, list[Guess]]] = (
            WeakKeyDictionary()
        )

    @property
    def rate(self) -> float:
        return self._overall.value

    def chance(self, guess: Guess) -> float:
        """The probability that it is accepted, given that the guesses before it are."""
        return self._buckets[guess.bucket].value

    def expect(self, sequence: SequenceState, guesses: list[Guess]) -> None:
        self._unjudged[sequence] = len(sequence.tokens), guesses

    def learn(self, sequences: Iterable[SequenceState]) -> None:
        for sequence in sequences:
            start, guesses = self._unjudged.pop(sequence, (0, []))
            for guess, actual in zip(
                guesses, sequence.tokens[start : start + len(guesses)], strict=False
            ):
                is_right = guess.token == actual
                self._buckets[guess.bucket].record(is_right)
                self._overall.record(is_right)
                if not is_right:
                    break
