"""What a drafter is, and what it knows of the costs of a step."""

from collections.abc import Mapping
from typing import Protocol

from corelm.server.engine.sequence import SequenceState

Drafts = dict[SequenceState, list[int]]


def moving_average(average: float, value: float, decay: float) -> float:
    return decay * average + (1 - decay) * value


class Costs:
    """Moving averages over the steps that only decode. A guess is worth checking if its chance of
    being right, times `token_seconds`, is more than `row_seconds`."""

    def __init__(self) -> None:
        self.step_seconds = 0.0  # without drafting; 0 until a step has been timed
        self.token_seconds = self.row_seconds = 0.0
        self._drafting_seconds, self._rows_each, self._tokens_each = 0.0, 1.0, 1.0

    def record(self, seconds: float, drafting: float, rows_each: float, tokens_each: float) -> None:
        """The last two are means over the step's sequences."""
        self.step_seconds = moving_average(self.step_seconds or seconds, seconds, 0.7)
        self._drafting_seconds = moving_average(self._drafting_seconds, drafting, 0.9)
        self._rows_each = moving_average(self._rows_each, rows_each, 0.7)
        self._tokens_each = moving_average(self._tokens_each, tokens_each, 0.9)

    def prepare(self, sequences: int, prefill_speed: float) -> None:
        """For a step of so many sequences. A row's arithmetic takes as long as in prefill, but
        up to half hides behind the reading of the weights, unless it fills most of the step."""
        step = self.step_seconds
        self.token_seconds = (step + self._drafting_seconds) / (sequences * self._tokens_each)
        busy_share = sequences * self._rows_each / prefill_speed / step if step else 1
        self.row_seconds = min(1, max(0.5, busy_share)) / prefill_speed

    def gain(self, chance: float) -> float:
        """The seconds that checking a guess saves, on average."""
        return chance * self.token_seconds - self.row_seconds


class Drafter(Protocol):
    def draft(self, rooms: Mapping[SequenceState, int], costs: Costs) -> Drafts:
        """Guesses for any of these sequences, up to so many tokens. Their tokens only grow."""
