"""Where a draft model keeps its keys, values and states, and how far it has read each sequence.

A mistake here could only make guesses worse: the served model recomputes all that it relies on.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from corelm.configs.engine import BLOCK_SIZE
from corelm.model.run.batch import Slots
from corelm.server.engine.schedule.states import StatePool
from corelm.server.engine.sequence import SequenceState


@dataclass
class Cursor:
    """Where a sequence's drafting starts."""

    computed: int  # known tokens that the draft model has read
    known: Slots = field(default_factory=Slots)  # state slots for reading more of them
    guessed: int = 0  # the slot for the state after guesses


Cursors = dict[SequenceState, Cursor]


class DraftCache(Protocol):
    def cursors(self, sequences: Sequence[SequenceState]) -> AbstractContextManager[Cursors]:
        """Leaves out sequences that do not fit. The caller must keep `computed` up to date."""

    def keep_guesses(self, sequence: SequenceState, guesses: Sequence[int]) -> None:
        """The draft model has read these after the known tokens."""


class SharedCache:
    """A copy of the served model reads that model's cache, and writes only past its end."""

    def __init__(self, states: StatePool | None) -> None:
        self.states = states

    @contextmanager
    def cursors(self, sequences: Sequence[SequenceState]) -> Iterator[Cursors]:
        if not (states := self.states):
            yield {sequence: Cursor(sequence.computed) for sequence in sequences}
            return
        spares = states.slots.allocate(min(len(sequences), states.slots.free))
        yield {
            sequence: Cursor(sequence.computed, Slots(states.slot_of(sequence), spare), spare)
            for sequence, spare in zip(sequences, spares, strict=False)
        }
        states.slots.release(spares)

    def keep_guesses(self, sequence: SequenceState, guesses: Sequence[int]) -> None:
        pass


@dataclass
class Progress:
    cursor: Cursor
    blocks: list[int]  # the sequence's own list, which preemption replaces
    hashes: list[int]  # of the empty prefix, then of the prefix up to each full block
    guesses: Sequence[int] = ()


class OwnCache:
    """A separate KV cache with the served model's block numbers, so it needs no allocator. It is
    filled only when drafts are wanted. Hashes tell which blocks already hold a prefix."""

    def __init__(self, state_slots: int) -> None:
        self._state_slots = state_slots
        self._progress: dict[SequenceState, Progress] = {}
        self._filled: dict[int, int] = {}  # hashes, by block

    @contextmanager
    def cursors(self, sequences: Sequence[SequenceState]) -> Iterator[Cursors]:
        self._progress = {s: own for s, own in self._progress.items() if s.blocks is own.blocks}
        for sequence in sequences:
            if sequence in self._progress:
                self._accept_guesses(sequence)
            elif not self._state_slots or 2 * len(self._progress) < self._state_slots:
                self._progress[sequence] = self._start(sequence)
        kept = {s: self._progress[s] for s in sequences if s in self._progress}
        for sequence, progress in kept.items():
            for block in sequence.blocks[progress.cursor.computed // BLOCK_SIZE :]:
                self._filled.pop(block, None)
        yield {sequence: progress.cursor for sequence, progress in kept.items()}
        for sequence, progress in kept.items():
            while len(hashes := progress.hashes) <= progress.cursor.computed // BLOCK_SIZE:
                hashes.append(_next_hash(sequence, hashes))
                self._filled[sequence.blocks[len(hashes) - 2]] = hashes[-1]

    def keep_guesses(self, sequence: SequenceState, guesses: Sequence[int]) -> None:
        if not self._state_slots:  # a state cannot be rolled back, so accepted guesses are reread
            self._progress[sequence].guesses = guesses

    def _accept_guesses(self, sequence: SequenceState) -> None:
        progress = self._progress[sequence]
        new = sequence.tokens[progress.cursor.computed : -1]
        for guessed, actual in zip(progress.guesses, new, strict=False):
            if guessed != actual:
                break
            progress.cursor.computed += 1
        progress.guesses = ()

    def _start(self, sequence: SequenceState) -> Progress:
        hashes = [hash(sequence.first_prefix)]
        if self._state_slots:
            taken = {progress.cursor.known.target for progress in self._progress.values()}
            slot = min({*range(0, self._state_slots, 2)} - taken)
            return Progress(Cursor(0, Slots(slot, slot), slot + 1), sequence.blocks, hashes)
        for block in sequence.blocks[: sequence.computed // BLOCK_SIZE]:
            if self._filled.get(block) != (following := _next_hash(sequence, hashes)):
                break
            hashes.append(following)
        return Progress(Cursor((len(hashes) - 1) * BLOCK_SIZE), sequence.blocks, hashes)


def _next_hash(sequence: SequenceState, hashes: list[int]) -> int:
    end = len(hashes) * BLOCK_SIZE
    return hash((hashes[-1], *sequence.tokens[end - BLOCK_SIZE : end]))
