"""What a drafter is."""

from collections.abc import Mapping
from typing import Protocol

from corelm.server.engine.sequence import SequenceState
from corelm.server.engine.speculation.costs import Costs

Drafts = dict[SequenceState, list[int]]


class Drafter(Protocol):
    def draft(self, rooms: Mapping[SequenceState, int], costs: Costs) -> Drafts:
        """Guesses for any of these sequences, up to so many tokens. Their tokens only grow."""
