"""Turns a sequence's tokens into text as they come, and watches for stop strings."""

from collections.abc import Mapping, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from corelm.configs.sampling import SamplingParams
from corelm.server.text.stop_strings import StopStrings

CONTEXT_TOKENS = 4  # prompt tokens decoded first, because some tokenizers drop a leading space
REPLACEMENT = "\ufffd"
MOST_PENDING = 32  # after this many tokens without a whole character, the bytes are invalid


class Detokenizer:
    """Never hands out half a character, or text that may turn out to start a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        params: SamplingParams,
        marks: Mapping[int, str] = {},
        end_text: str = "",
    ) -> None:
        """`marks` are special tokens whose text is kept, for a parser or a stop string to see."""
        self._marks = marks
        self._tokenizer = tokenizer
        self._params = params
        self._pending: list[int] = []  # tokens that have given no text yet
        self._restart(list(prompt[-CONTEXT_TOKENS:]))
        stops = [*params.stop_strings, end_text] if end_text else params.stop_strings
        self._stops = StopStrings(stops, params, marks.values()) if stops else None

    @property
    def matched_stop(self) -> str | None:
        return self._stops.matched if self._stops else None

    def add(self, token_id: int, may_stop: bool = True) -> str:
        text = self._next_text(token_id) + self._marks.get(token_id, "")
        return self._stops.release(text) if text and self._stops and may_stop else text

    def _next_text(self, token_id: int) -> str:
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
        return text

    def flush(self) -> str:
        """All that is held back, for when the sequence ends."""
        held = self._stops.held if self._stops else ""
        return "" if self.matched_stop else held + self._decode(self._pending)

    def _restart(self, context: list[int]) -> None:
        # Byte tokens decode only from the first byte of a character on.
        while self._decode(context).endswith(REPLACEMENT):
            context = context[1:]
        self._stream = DecodeStream(context, self._params.skip_special_tokens)

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, self._params.skip_special_tokens))
