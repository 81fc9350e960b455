"""Drafts for speculative decoding, by prompt lookup.

It finds the last earlier occurrence of a sequence's final tokens, and guesses what followed there.
"""

import sys
from collections.abc import Sequence

from corelm.configs.speculation import Speculation

FREE_ROWS = 3  # reading the weights takes about as long as computing this many rows
DECAY = 0.75  # of the hit rate, which is a moving average over guesses


class Drafter:
    """It always guesses, which is free, but drafts only while its hit rate is worth the cost."""

    def __init__(self, settings: Speculation) -> None:
        self.settings = settings
        self._text = ""  # a character for each token, so that str.rfind does the search
        self._guess: list[int] = []
        self._hit_rate = 0.5

    def draft(self, tokens: Sequence[int], running: int) -> list[int]:
        """`tokens` only ever grows. The more sequences are `running`, the more a row costs."""
        new = tokens[len(self._text) :]
        self._text += "".join(chr(token % sys.maxunicode) for token in new)
        for guessed, actual in zip(self._guess, new, strict=False):
            self._hit_rate = DECAY * self._hit_rate + (1 - DECAY) * (guessed == actual)
        self._guess = self._look_up(tokens)
        cost = running / (running + FREE_ROWS)
        return [token for i, token in enumerate(self._guess) if self._hit_rate ** (i + 1) > cost]

    def _look_up(self, tokens: Sequence[int]) -> list[int]:
        settings, text = self.settings, self._text
        for length in range(settings.prompt_lookup_max, settings.prompt_lookup_min - 1, -1):
            if (start := text.rfind(text[-length:], 0, -1)) >= 0:
                count = settings.num_speculative_tokens
                # A match near the end means that the text repeats, so the guess repeats too.
                return ([*tokens[start + length : start + length + count]] * count)[:count]
        return []
