"""Finds stop strings in text that arrives in pieces."""

import re
from collections.abc import Collection, Sequence

from corelm.configs.sampling import SamplingParams

HEADER_STARTS, HEADER_END = ("<|start|>", "<|channel|>"), "<|message|>"  # Harmony's
HEADER = re.compile(r"(?:<\|\w+\|>[a-z]*| to(?:=[^\s<]*|\Z)| json| )*")


class StopStrings:
    """Holds back text that may turn out to be the start of a stop string."""

    def __init__(
        self, stops: Sequence[str], params: SamplingParams, marks: Collection[str]
    ) -> None:
        """If a parser reads a header's `marks`, it hides them and the words between them."""
        self._hidden = {*marks} if {*HEADER_STARTS, HEADER_END} <= {*marks} else set()
        self._header = ""  # so far
        self._stops = stops
        self._includes_stop = params.include_stop_str_in_output
        self.held = ""
        self.matched: str | None = None

    def release(self, new_text: str) -> str:
        """The text that is now safe to send."""
        text, stops = self.held + new_text, self._stops
        if self._hidden and self._is_hidden(new_text):
            stops = [stop for stop in stops if any(mark in stop for mark in self._hidden)]
        # The first to be completed wins, so the result does not depend on where tokens end.
        matches = [(at + len(stop), at, stop) for stop in stops if (at := text.find(stop)) >= 0]
        if matches:
            end, start, self.matched = min(matches)
            return text[: end if self._includes_stop else start]
        open_starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in stops))
        cut = next(open_starts, len(text))
        self.held = text[cut:]
        return text[:cut]

    def _is_hidden(self, new_text: str) -> bool:
        header = self._header + new_text
        is_in_header = header.startswith(HEADER_STARTS) and bool(HEADER.fullmatch(header))
        self._header = header if is_in_header and new_text != HEADER_END else ""
        return is_in_header or new_text in self._hidden
