"""The pools beside the KV cache's blocks: of recurrent states, or of sliding windows' blocks."""

from typing import NamedTuple

from torch import Tensor


class SlotRule(NamedTuple):
    """How many slots such a pool has. The defaults are for recurrent states."""

    least: int = 2  # a sequence's state, and a snapshot for it to start from
    most_each: int = 5  # for a sequence: its own, and snapshots of two prompts and their replies
    share: float = 0.5  # of the cache, at most

    def slots(self, slot_bytes: int, budget: int, promised: int, sequences: int) -> int:
        """Of the cache's `budget`, `promised` bytes must go to blocks."""
        if not slot_bytes:
            return 0
        fitting = min(int(budget * self.share), budget - promised) // slot_bytes
        return max(self.least, min(fitting, self.most_each * sequences))


STATES = SlotRule()


class WindowPool(NamedTuple):
    """The blocks of layers with a window, if they have fewer than the others (windows.py)."""

    size: int
    table: Tensor  # a window block for each block, which the scheduler keeps up to date
