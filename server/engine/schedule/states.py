"""Slots for recurrent states: one for each running sequence, and snapshots in the rest.

A state cannot be run backwards. So a cached prefix can be reused only up to its last snapshot, and
checking a draft takes a snapshot before each guess.
A snapshot is keyed by the serial number of its prefix (blocks.py).
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from corelm.configs.engine import BLOCK_SIZE
from corelm.model.run.batch import Slots
from corelm.server.engine.schedule.blocks import BlockPool, Prefix

# A chat prompt ends with a few tokens that open the reply, which may differ in the next turn.
UNSURE_TOKENS = 8
# With fewer slots per sequence than this, snapshots of replies would evict those of prompts.
ROOMY_SLOTS = 5


class SlotPool(BlockPool):
    """A snapshot is published like a block that has a prefix and no tokens of its own."""

    def find(self, prefix: Prefix) -> int | None:
        """The slot that holds this prefix's snapshot."""
        return self._cached.get((prefix, ()), (None,))[0]

    def forget(self, prefix: Prefix) -> None:
        """Evicts this prefix's snapshot, unless it is in use."""
        if (block := self.find(prefix)) is not None and block in self._idle:
            self.evicting(block)
            del self._idle[block], self._cached[self._keys.pop(block)]
            self._empty.append(block)


@dataclass
class SequenceSlots:
    slot: int
    source: int | None  # the snapshot that its first chunk will start from
    branch_points: tuple[int, int]  # lengths at which later prompts are likely to diverge from it
    latest: int | None = None  # past the branch points, it keeps only its latest snapshot


class StatePool:
    """Needs two slots, so that a lone sequence can start from a snapshot."""

    def __init__(self, size: int) -> None:
        self.slots = SlotPool(size)
        self.snapshot_tokens = 0  # if set, a prompt also gets a snapshot at each multiple of it
        self.clear()

    def clear(self) -> None:
        self.slots.clear()
        self._sequences: dict[Hashable, SequenceSlots] = {}
        # Snapshots in use by the present step. They are not reused or evicted until it ends.
        self._read: list[int] = []
        self._written: dict[int, int] = {}
        self._draft_snapshots: dict[Hashable, dict[int, int]] = {}  # slots, by prefix length

    def end_step(self) -> None:
        for prefix, slot in self._written.items():
            self.slots.publish(slot, prefix, ())
        self.slots.release([*self._read, *self._written.values()])
        self.slots.release(
            [slot for copies in self._draft_snapshots.values() for slot in copies.values()]
        )
        self._read, self._written, self._draft_snapshots = [], {}, {}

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
        branch_points = (
            len(prefixes) * BLOCK_SIZE,
            (length - UNSURE_TOKENS) // BLOCK_SIZE * BLOCK_SIZE,
        )
        self._sequences[sequence] = SequenceSlots(self.slots.allocate(1)[0], source, branch_points)

    def advance(self, sequence: Hashable, prefixes: Mapping[int, int]) -> Slots:
        """The slots of a chunk. `prefixes` has the serial numbers that it completes, by length."""
        own, snapshots = self._sequences[sequence], {}
        for length, prefix in prefixes.items():
            if prefix in self._written or self.slots.find(prefix) is not None:
                continue
            if length > max(own.branch_points) and self.slots.size >= ROOMY_SLOTS * len(
                self._sequences
            ):
                if own.latest is not None:
                    self.slots.forget(own.latest)
                own.latest = prefix
            elif length not in own.branch_points and not self._is_regular(length):
                continue
            if self.slots.free:
                snapshots[length] = self._written[prefix] = self.slots.allocate(1)[0]
        source, own.source = own.source, None
        if source is not None:
            self._read.append(source)
        return Slots(own.slot if source is None else source, own.slot, snapshots)

    def _is_regular(self, length: int) -> bool:
        return bool(self.snapshot_tokens) and length % self.snapshot_tokens == 0

    def slot_of(self, sequence: Hashable) -> int:
        return self._sequences[sequence].slot

    def room_for_draft(self, slots: Slots, length: int) -> int:
        """Each position can save one state snapshot. A draft may take half of the free slots."""
        return 0 if length in slots.snapshots else (self.slots.free + 1) // 2

    def snapshot_draft(self, sequence: Hashable, slots: Slots, lengths: range) -> Slots:
        copies = dict(zip(lengths, self.slots.allocate(len(lengths)), strict=True))
        self._draft_snapshots[sequence] = copies
        return slots._replace(snapshots={**slots.snapshots, **copies})

    def roll_back(self, sequence: Hashable, length: int) -> None:
        """Restores the state after the last accepted token. If all were accepted, it is current."""
        own, copies = self._sequences[sequence], self._draft_snapshots[sequence]
        if length in copies:
            own.slot, copies[length] = copies[length], own.slot

    def release(self, sequence: Hashable) -> None:
        own = self._sequences.pop(sequence)
        self.slots.release([own.slot] if own.source is None else [own.slot, own.source])
