"""Limits the time lost to probes: guesses that only tell if drafting would pay again."""

from corelm.server.engine.speculation.costs import timed_average

PROBING_SHARE = 0.01  # of all decoding time
# What a drafter that pays may save up for a bad spell, in plain steps.
MOST_CREDIT = 32
GUESSES_AFTER_READING = 8  # fewer would tell too little to be worth catching up for


class ProbingBudget:
    def __init__(self) -> None:
        self._seconds = 0.0
        self._token_seconds = 0.0  # for the draft model to read one

    def save(self, step_seconds: float, is_drafting: bool) -> None:
        self._seconds += PROBING_SHARE * step_seconds
        if is_drafting:
            self._seconds = min(self._seconds, MOST_CREDIT * step_seconds)

    def affords(self, loss: float, unread: int) -> bool:
        """A probe that loses so many seconds, once the draft model has read so many tokens."""
        guesses = GUESSES_AFTER_READING if unread else 1
        return guesses * loss + unread * self._token_seconds <= self._seconds

    def spend(self, seconds: float) -> None:
        self._seconds = max(0, self._seconds - seconds)

    def record_reading(self, seconds: float, tokens: int) -> None:
        self._token_seconds = timed_average(self._token_seconds, seconds / tokens, 0.5)
