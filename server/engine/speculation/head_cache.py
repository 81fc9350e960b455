"""The served model's states that its head has yet to read, and when they enter the head's cache.

That cache has the served model's block numbers, and a block is filled in the step that completes
the model's. So the prefix caches keep both. A block's last entry also depends on the token after
it, which may differ for a later user of the block. That can only make a guess worse.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from corelm.configs.engine import BLOCK_SIZE
from corelm.model.drafters.runners import HeadRunner
from corelm.model.run.batch import Chunk
from corelm.model.run.runner import Job
from corelm.model.sampling.scores import Floats
from corelm.server.engine.sequence import SequenceState
from corelm.server.engine.speculation.draft_cache import Cursor, Cursors

MOST_ROWS = 256  # that are stored together, but for those of one sequence


class Unread(NamedTuple):
    start: int  # the position of the first state
    states: Floats
    blocks: Sequence[int]  # the sequence's own list, which preemption replaces

    @property
    def end(self) -> int:
        return self.start + len(self.states)

    def chunk(self, sequence: SequenceState) -> Chunk:
        """Each state goes with the token after it."""
        tokens = sequence.tokens[self.start + 1 : self.end + 1]
        return Chunk(tokens, self.start, self.blocks, len(tokens), text_length=len(sequence.tokens))

    def last(self) -> "Unread":
        return Unread(self.end - 1, self.states[-1:].copy(), self.blocks)


class HeadCache:
    def __init__(self, runner: HeadRunner) -> None:
        self.runner = runner
        self.unread: WeakKeyDictionary[SequenceState, Unread] = WeakKeyDictionary()

    def add(self, jobs: Mapping[SequenceState, Job], states: Sequence[Floats]) -> None:
        """Once a step's sequences have their new tokens, and before the next is planned."""
        completing = []
        for (sequence, job), rows in zip(jobs.items(), states, strict=True):
            start = job.chunk.start + len(job.chunk.token_ids) - len(rows)
            rows = rows[: len(sequence.tokens) - 1 - start]  # the others are of wrong guesses
            if not len(rows):
                continue
            new, old = Unread(start, rows, job.chunk.blocks), self.unread.get(sequence)
            if not self.runner.model.has_cache:
                self.unread[sequence] = new.last()
                continue
            if old and old.end == start and old.blocks is new.blocks:
                self.unread[sequence] = old._replace(states=np.concatenate([old.states, rows]))
            else:
                self.unread[sequence] = new._replace(states=rows.copy())
            if new.end // BLOCK_SIZE > start // BLOCK_SIZE:
                completing.append(sequence)
        self.store(completing)

    def store(self, sequences: Sequence[SequenceState]) -> None:
        """Each one's last state stays, since a guess starts from it."""
        batch: dict[SequenceState, Unread] = {}
        for sequence in sequences:
            batch[sequence] = self.unread[sequence]
            self.unread[sequence] = batch[sequence].last()
            if sequence is sequences[-1] or sum(len(u.states) for u in batch.values()) >= MOST_ROWS:
                chunks = [unread.chunk(own) for own, unread in batch.items()]
                self.runner.store(chunks, [unread.states for unread in batch.values()])
                batch = {}

    @contextmanager
    def cursors(self, sequences: Sequence[SequenceState]) -> Iterator[Cursors]:
        known = ((s, self.unread.get(s)) for s in sequences)
        yield {
            sequence: Cursor(unread.start + 1)
            for sequence, unread in known
            if unread and unread.blocks is sequence.blocks and unread.end == sequence.computed
        }

    def keep_guesses(self, sequence: SequenceState, guesses: Sequence[int]) -> None:
        """The first guess has read every state. Later ones had stand-ins, so they do not count."""
        end, blocks = self.unread[sequence].end, sequence.blocks
        self.unread[sequence] = Unread(end, self.unread[sequence].states[:0], blocks)
