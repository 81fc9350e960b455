"""Prompt lookup: finds the text's last n-gram earlier in it, and drafts what followed there."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from corelm.configs.speculation import Speculation
from corelm.server.engine.sequence import SequenceState
from corelm.server.engine.speculation.costs import Costs, moving_average
from corelm.server.engine.speculation.drafter import Drafts

LEAST_RATE_BESIDE_A_MODEL = 0.75  # a draft model is right about this often
HINT_MATCHES = (4, 3, 2)  # the lengths that are tried


@dataclass
class History:
    text: str = ""  # a character for each token, so that str.rfind does the search
    guess: list[int] = field(default_factory=list)
    hit_rate: float = 0.5

    def extend(self, tokens: Sequence[int]) -> None:
        new = tokens[len(self.text) :]
        self.text += _as_text(new)
        for guessed, actual in zip(self.guess, new, strict=False):
            self.hit_rate = moving_average(self.hit_rate, guessed == actual, 0.75)
            if guessed != actual:
                break


class PromptLookup:
    """Tracks its hit rate at every step, which is free, but drafts only while that saves time."""

    def __init__(self, settings: Speculation) -> None:
        self.settings = settings
        self._least_rate = LEAST_RATE_BESIDE_A_MODEL if settings.has_model else 0
        self._histories: WeakKeyDictionary[SequenceState, History] = WeakKeyDictionary()

    def draft(self, limits: Mapping[SequenceState, int], costs: Costs) -> Drafts:
        drafts = {}
        for sequence, limit in limits.items():
            history = self._histories.setdefault(sequence, History())
            history.extend(sequence.tokens)
            history.guess, rate = self._look_up(history.text, sequence.tokens), history.hit_rate
            length = sum(costs.gain(rate**depth, depth) > 0 for depth in range(1, limit + 1))
            if rate >= self._least_rate and (draft := history.guess[:length]):
                drafts[sequence] = draft
        return drafts

    def hint(self, sequence: SequenceState, ahead: Sequence[int]) -> list[int]:
        """One token or none, to follow the sequence and `ahead`. About half are right."""
        history = self._histories.setdefault(sequence, History())
        history.extend(sequence.tokens)
        ending = history.text[-max(HINT_MATCHES) :] + _as_text(ahead)
        for length in HINT_MATCHES:
            if (start := history.text.rfind(match := ending[-length:], 0, -1)) >= 0:
                return [sequence.tokens[start + len(match)]]
        return []

    def _look_up(self, text: str, tokens: Sequence[int]) -> list[int]:
        settings = self.settings
        for length in range(settings.prompt_lookup_max, settings.prompt_lookup_min - 1, -1):
            if (start := text.rfind(text[-length:], 0, -1)) >= 0:
                count = settings.num_speculative_tokens
                # A match near the end means that the text repeats, so the guess repeats too.
                return ([*tokens[start + length : start + length + count]] * count)[:count]
        return []


def _as_text(tokens: Sequence[int]) -> str:
    return "".join(chr(token % sys.maxunicode) for token in tokens)
