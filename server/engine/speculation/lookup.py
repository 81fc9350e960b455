"""Prompt lookup: finds the text's last n-gram earlier in it, and drafts what followed there."""

import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from corelm.configs.speculation import Speculation
from corelm.server.engine.sequence import SequenceState
from corelm.server.engine.speculation.costs import Costs, moving_average
from corelm.server.engine.speculation.drafter import Drafts

LEAST_RATE_BESIDE_A_MODEL = 0.75  # a draft model is right about this often
SEARCHING_SHARE = 0.003  # of decoding time, for sequences that are not copying
COPYING_RATE = 0.75
MOST_CREDIT = 16  # in steps' shares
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
    """Tracks its hit rate also in steps without a draft, and drafts only while that saves time."""

    def __init__(self, settings: Speculation) -> None:
        self.settings = settings
        self._least_rate = LEAST_RATE_BESIDE_A_MODEL if settings.has_model else 0
        self._credit = 0.0  # seconds
        self._histories: WeakKeyDictionary[SequenceState, History] = WeakKeyDictionary()

    def draft(self, limits: Mapping[SequenceState, int], costs: Costs) -> Drafts:
        drafts, share = {}, SEARCHING_SHARE * costs.plain_seconds
        self._credit = min(self._credit + share, MOST_CREDIT * share)
        may_search, started = self._credit > 0, time.perf_counter()
        for sequence, limit in limits.items():
            if (history := self._histories.get(sequence)) is None:
                history = self._histories[sequence] = History()
            if may_search or history.hit_rate > COPYING_RATE:
                history.extend(sequence.tokens)
                history.guess = self._look_up(history.text, sequence.tokens)
                if length := self._length(history, limit, costs):
                    drafts[sequence] = history.guess[:length]
        if may_search:  # a first look reads the whole prompt, which is slight beside its prefill
            self._credit -= min(time.perf_counter() - started, MOST_CREDIT * share)
        return drafts

    def _length(self, history: History, limit: int, costs: Costs) -> int:
        length, rate = 0, history.hit_rate
        limit = min(limit, len(history.guess)) if rate >= self._least_rate else 0
        while length < limit and costs.gain(rate ** (length + 1), length + 1) > 0:
            length += 1
        return length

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
        """What followed the latest of the longest matches. A longer one cannot end later."""
        settings, end, after = self.settings, len(text) - 1, 0
        for length in range(settings.prompt_lookup_min, settings.prompt_lookup_max + 1):
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            end = after = start + length
        count = settings.num_speculative_tokens if after else 0
        # A match near the end means that the text repeats, so the guess repeats too.
        return ([*tokens[after : after + count]] * count)[:count]


def _as_text(tokens: Sequence[int]) -> str:
    return "".join(chr(token % sys.maxunicode) for token in tokens)
