"""Limits the time lost to probes: guesses made only to see if drafting would save time again."""

from corelm.server.engine.speculation.costs import timed_average

PROBING_SHARE = 0.01  # of all decoding time
# In plain steps. It keeps a drafter with a good record running through a short run of misses.
MOST_CREDIT = 32
GUESSES_AFTER_READING = 8  # a catch-up must be followed by this many probes to be worthwhile


class ProbingBudget:
    def __init__(self) -> None:
        self._seconds = 0.0
        self._token_seconds = 0.0  # for the draft model to read one

    def save(self, step_seconds: float, is_drafting: bool) -> None:
        self._seconds += PROBING_SHARE * step_seconds
        if is_drafting:
            self._seconds = min(self._seconds, MOST_CREDIT * step_seconds)

    def affords(self, loss: float, unread: int) -> bool:
        """Whether the budget covers reading `unread` tokens, and probes that each lose `loss`."""
        guesses = GUESSES_AFTER_READING if unread else 1
        return guesses * loss + unread * self._token_seconds <= self._seconds

    def spend(self, seconds: float) -> None:
        self._seconds = max(0, self._seconds - seconds)

    def record_reading(self, seconds: float, tokens: int) -> None:
        self._token_seconds = timed_average(self._token_seconds, seconds / tokens, 0.5)
