"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Holds back text that may turn out to be the start of a stop string."""

    def __init__(self, stops: Sequence[str], includes_stop: bool) -> None:
        self._stops = stops
        self._includes_stop = includes_stop
        self.held = ""
        self.matched: str | None = None

    def release(self, new_text: str) -> str:
        """The text that is now safe to send."""
        text, stops = self.held + new_text, self._stops
        # The first to be completed wins, so the result does not depend on where tokens end.
        matches = [(at + len(stop), at, stop) for stop in stops if (at := text.find(stop)) >= 0]
        if matches:
            end, start, self.matched = min(matches)
            return text[: end if self._includes_stop else start]
        open_starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in stops))
        cut = next(open_starts, len(text))
        self.held = text[cut:]
        return text[:cut]
