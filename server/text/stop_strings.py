"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Collection, Sequence

from corelm.configs.sampling import SamplingParams

HEADER_STARTS, HEADER_END = ("<|start|>", "<|channel|>"), "<|message|>"  # Harmony's


class StopStrings:
    """Holds back text that may turn out to be the start of a stop string."""

    def __init__(
        self, stops: Sequence[str], params: SamplingParams, marks: Collection[str]
    ) -> None:
        """If a parser reads a header's `marks`, it hides the words between them."""
        self._has_headers, self._is_in_header = {*HEADER_STARTS, HEADER_END} <= {*marks}, False
        self._stops = stops
        self._includes_stop = params.include_stop_str_in_output
        self.held = ""
        self.matched: str | None = None

    def release(self, new_text: str) -> str:
        """The text that is now safe to send."""
        if self._has_headers and (new_text.startswith("<|") or "\n" in new_text):
            self._is_in_header |= new_text in HEADER_STARTS
            self._is_in_header &= new_text != HEADER_END and "\n" not in new_text
        elif self._is_in_header:
            text, self.held = self.held + new_text, ""
            return text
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
