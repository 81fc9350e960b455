"""Learns how often a draft model's guesses are right, by its own confidence in them."""

from bisect import bisect
from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from corelm.configs.sampling import SamplingParams
from corelm.server.engine.sequence import SequenceState
from corelm.server.engine.speculation.costs import moving_average

CONFIDENCES = (0.15, 0.3, 0.5, 0.7, 0.9)  # the bounds between kinds of guess


class Guess(NamedTuple):
    token: int
    kind: tuple[int, bool]

    @classmethod
    def of(cls, token: int, probability: float, params: SamplingParams) -> "Guess":
        return cls(token, (bisect(CONFIDENCES, probability), params.greedy))


class Acceptance:
    """A guess that was not worth checking is judged too, once the real token is known."""

    def __init__(self) -> None:
        self.rate = 0.8  # of all guesses
        self._rates: dict[tuple[int, bool], float] = {}
        self._open: WeakKeyDictionary[SequenceState, tuple[int, list[Guess]]] = WeakKeyDictionary()

    def chance(self, guess: Guess) -> float:
        """That it is right, if the guesses before it are."""
        level, _ = guess.kind
        return self._rates.get(guess.kind, 0.5 + 0.48 * level / len(CONFIDENCES))

    def expect(self, sequence: SequenceState, guesses: list[Guess]) -> None:
        self._open[sequence] = len(sequence.tokens), guesses

    def learn(self, sequences: Iterable[SequenceState]) -> None:
        for sequence in sequences:
            start, guesses = self._open.pop(sequence, (0, []))
            for guess, actual in zip(
                guesses, sequence.tokens[start : start + len(guesses)], strict=False
            ):
                is_right = guess.token == actual
                self._rates[guess.kind] = moving_average(self.chance(guess), is_right, 0.98)
                self.rate = moving_average(self.rate, is_right, 0.94)
                if not is_right:
                    break
