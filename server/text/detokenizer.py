"""Turns a sequence's tokens into text as they come, and watches for stop strings."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from corelm.configs.sampling import SamplingParams

CONTEXT_TOKENS = 4  # of the prompt: some tokenizers drop a space at the very start
REPLACEMENT = "\ufffd"
MOST_PENDING = 32  # tokens; a longer run without a whole character is not a cut character


class Detokenizer:
    """Never hands out half a character, or text that may turn out to start a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams) -> None:
        self._tokenizer = tokenizer
        self._params = params
        self._pending: list[int] = []  # tokens that have given no text yet
        self._held = ""
        self._restart(list(prompt[-CONTEXT_TOKENS:]))
        self.matched_stop: str | None = None

    def add(self, token_id: int, may_stop: bool = True) -> str:
        self._pending.append(token_id)
        try:
            text = self._stream.step(self._tokenizer, token_id)
            is_stuck = text is None and len(self._pending) >= MOST_PENDING
        except Exception:  # tokenizers raises a bare one when a stray byte changes earlier text
            is_stuck = True
        if is_stuck:
            text = self._decode(self._pending)
            self._restart(self._pending[-1:])
        if text is None:
            return ""
        self._pending = []
        return self._release(self._held + text) if may_stop else text

    def flush(self) -> str:
        """All that is held back, for when the sequence ends."""
        return "" if self.matched_stop else self._held + self._decode(self._pending)

    def _restart(self, context: list[int]) -> None:
        if self._decode(context).endswith(REPLACEMENT):
            context = []
        self._stream = DecodeStream(context, self._params.skip_special_tokens)

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, self._params.skip_special_tokens))

    def _release(self, text: str) -> str:
        stops = self._params.stop_strings
        # The first to be completed wins, so the result does not depend on where tokens end.
        matches = [(at + len(stop), at, stop) for stop in stops if (at := text.find(stop)) >= 0]
        if matches:
            end, start, self.matched_stop = min(matches)
            return text[: end if self._params.include_stop_str_in_output else start]
        open_starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in stops))
        cut = next(open_starts, len(text)) if stops else len(text)
        self._held = text[cut:]
        return text[:cut]
