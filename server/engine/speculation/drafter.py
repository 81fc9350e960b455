"""The interface of a drafter."""

from collections.abc import Mapping
from typing import Protocol

from corelm.server.engine.sequence import SequenceState
from corelm.server.engine.speculation.costs import Costs

Drafts = dict[SequenceState, list[int]]


class Drafter(Protocol):
    def draft(self, limits: Mapping[SequenceState, int], costs: Costs) -> Drafts:
        """Drafts for any of these sequences, each within its limit. Their tokens only grow."""
