"""Ends a model's reasoning at its budget, by choosing the next tokens for it."""

from collections.abc import Sequence

from corelm.server.text.detokenizer import REPLACEMENT
from corelm.server.text.reply_form import ThoughtLimit
from corelm.server.text.tokenizer import Tokenizer

MOST_DELAY = 8  # tokens past the budget, to finish a character or the opening mark


class ThoughtCloser:
    """It keeps no state, so all of a request's sequences and their drafts can share it."""

    def __init__(self, limit: ThoughtLimit, tokenizer: Tokenizer) -> None:
        self._limit, self._decode = limit, tokenizer.decode
        self._closing = tokenizer.encode(f"\n{limit.closing}", add_special_tokens=False)

    def next_token(self, output: Sequence[int]) -> int | None:
        """None while the model may choose."""
        budget, opening, closing = self._limit
        if len(output) >= budget + MOST_DELAY + len(self._closing):
            return None
        for start in range(budget, min(len(output), budget + MOST_DELAY) + 1):
            text = self._decode(output[:start]).lstrip()
            if closing in text:
                return None
            if text.startswith(opening) and not text.endswith(REPLACEMENT):
                return next(iter(self._closing[len(output) - start :]), None)
        return None
