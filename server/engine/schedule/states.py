"""Slots for recurrent states: one for each running sequence, and snapshots in the rest.

A state cannot be rewound, so a cached prefix can be reused only up to its last snapshot, and a
draft is checked with a copy of the state from before each guess.
A snapshot is known by the serial number of its prefix (blocks.py).
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from corelm.configs.engine import BLOCK_SIZE
from corelm.model.run.batch import Slots
from corelm.server.engine.schedule.blocks import BlockPool, Prefix

# A chat prompt ends with a few tokens that open the reply, which may differ in the next turn.
UNSURE_TOKENS = 8
# With fewer slots for each sequence, the snapshots of replies would push out those of prompts.
ROOMY_SLOTS = 5


class SlotPool(BlockPool):
    """A snapshot is published like a block that has a prefix and no tokens of its own."""

    def find(self, prefix: Prefix) -> int | None:
        """The slot that holds this prefix's snapshot."""
        return self._cached.get((prefix, ()), (None,))[0]

    def forget(self, prefix: Prefix) -> None:
        """Evicts this prefix's snapshot, unless it is in use."""
        if (block := self.find(prefix)) is not None and block in self._idle:
            del self._idle[block], self._cached[self._keys.pop(block)]
            self._empty.append(block)


@dataclass
class Holder:
    slot: int
    source: int | None  # the snapshot that its first chunk will start from
    marks: tuple[int, int]  # lengths at which later prompts are likely to diverge from it
    latest: int | None = None  # past the marks, it keeps only its latest snapshot


class StatePool:
    """Needs two slots, so that a lone sequence can start from a snapshot."""

    def __init__(self, size: int) -> None:
        self.slots = SlotPool(size)
        self.clear()

    def clear(self) -> None:
        self.slots.clear()
        self._holders: dict[Hashable, Holder] = {}
        # Snapshots in use by the present step. They are neither offered nor evicted until it ends.
        self._read: list[int] = []
        self._written: dict[int, int] = {}
        self._trials: dict[Hashable, dict[int, int]] = {}  # those copies' slots, by their lengths

    def end_step(self) -> None:
        for prefix, slot in self._written.items():
            self.slots.publish(slot, prefix, ())
        self.slots.release([*self._read, *self._written.values()])
        self.slots.release([slot for trial in self._trials.values() for slot in trial.values()])
        self._read, self._written, self._trials = [], {}, {}

    def reusable(self, prefixes: Sequence[int]) -> int | None:
        """How many of a new sequence's cached blocks it can skip. None if it has to wait."""
        for count in range(len(prefixes), 0, -1):
            if prefixes[count - 1] in self._written:
                return None
            if (slot := self.slots.find(prefixes[count - 1])) is not None:
                return count if self.slots.free > (not self.slots.users(slot)) else None
        return 0 if self.slots.free else None

    def start(self, sequence: Hashable, prefixes: Sequence[int], skipped: int, length: int) -> None:
        source = self.slots.find(prefixes[skipped - 1]) if skipped else None
        if source is not None:
            self.slots.share(source)
        marks = len(prefixes) * BLOCK_SIZE, (length - UNSURE_TOKENS) // BLOCK_SIZE * BLOCK_SIZE
        self._holders[sequence] = Holder(self.slots.allocate(1)[0], source, marks)

    def advance(self, sequence: Hashable, prefixes: Mapping[int, int]) -> Slots:
        """For a chunk that completes these prefixes, by their lengths."""
        holder, snapshots = self._holders[sequence], {}
        for length, prefix in prefixes.items():
            if prefix in self._written or self.slots.find(prefix) is not None:
                continue
            if length > max(holder.marks) and self.slots.size >= ROOMY_SLOTS * len(self._holders):
                if holder.latest is not None:
                    self.slots.forget(holder.latest)
                holder.latest = prefix
            elif length not in holder.marks:
                continue
            if self.slots.free:
                snapshots[length] = self._written[prefix] = self.slots.allocate(1)[0]
        source, holder.source = holder.source, None
        if source is not None:
            self._read.append(source)
        return Slots(holder.slot if source is None else source, holder.slot, snapshots)

    def slot_of(self, sequence: Hashable) -> int:
        return self._holders[sequence].slot

    def room_for_draft(self, slots: Slots, length: int) -> int:
        """A token gives only one copy. Half of the free slots stay with their snapshots."""
        return 0 if length in slots.snapshots else (self.slots.free + 1) // 2

    def try_draft(self, sequence: Hashable, slots: Slots, lengths: range) -> Slots:
        copies = dict(zip(lengths, self.slots.allocate(len(lengths)), strict=True))
        self._trials[sequence] = copies
        return slots._replace(snapshots={**slots.snapshots, **copies})

    def wind_back(self, sequence: Hashable, length: int) -> None:
        """To the last token that was right. If all were, the state is there already."""
        holder, copies = self._holders[sequence], self._trials[sequence]
        if length in copies:
            holder.slot, copies[length] = copies[length], holder.slot

    def release(self, sequence: Hashable) -> None:
        holder = self._holders.pop(sequence)
        self.slots.release([holder.slot] if holder.source is None else [holder.slot, holder.source])
