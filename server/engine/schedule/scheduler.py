"""Decides which sequences compute how many tokens in each step. It sees only integers.

Some of a sequence's known tokens are not computed yet, and a step shares its token budget among
those. This one rule covers chunked prefill, decode, prefix cache hits and preemption. A speculative
draft is computed after the known tokens, and counts only once it has been accepted.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from corelm.configs.engine import BLOCK_SIZE
from corelm.model.run.batch import Slots
from corelm.server.engine.schedule.blocks import EMPTY_PREFIX, BlockPool, Prefix
from corelm.server.engine.schedule.states import StatePool
from corelm.server.engine.schedule.token_budget import TokenBudget

# Allocated in advance while half the pool is free, so that a sequence's blocks are adjacent.
SPARE_BLOCKS = 7


@dataclass(eq=False)
class Schedulable:
    tokens: list[int]
    reads_prefix_cache: bool = True
    cache_salt: str | None = None
    is_paused: bool = False  # it keeps its blocks, but computes nothing in this step
    draft: list[int] = field(default_factory=list)
    computed: int = 0
    blocks: list[int] = field(default_factory=list)
    slots: Slots = field(default_factory=Slots)  # for its latest chunk
    prefix: Prefix = EMPTY_PREFIX  # the serial number of its full blocks so far
    cached_tokens: int | None = None  # prefix cache hits when it was first admitted


S = TypeVar("S", bound=Schedulable)


class Scheduler(Generic[S]):
    """First come, first served. Any one sequence must fit in the pool on its own."""

    def __init__(
        self, pool: BlockPool, max_running: int, caches_prefixes: bool, state_slots: int = 0
    ) -> None:
        self.pool = pool
        self.states = StatePool(state_slots) if state_slots else None
        self.max_running = max_running
        self.caches_prefixes = caches_prefixes
        self.running: list[S] = []
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.preemptions = 0

    def add(self, sequence: S) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: S) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
        else:
            self.running.remove(sequence)
            self._release(sequence)

    def clear(self) -> None:
        self.running.clear()
        self.waiting.clear()
        self.pool.clear()
        if self.states:
            self.states.clear()

    def schedule(self, budget: TokenBudget) -> list[tuple[S, range]]:
        """The positions that each sequence computes. Known ones count as computed from now on."""
        step: list[tuple[S, range]] = []
        preemptions, index = self.preemptions, 0
        if self.states:
            self.states.end_step()
        while not budget.spent:
            if index == len(self.running) and (self.preemptions > preemptions or not self._admit()):
                break
            sequence = self.running[index]
            if self._blocks_needed(sequence) > self.pool.free:
                self._preempt_newest()
                continue
            self._grow(sequence)
            index += 1
            if sequence.is_paused:
                continue
            start = sequence.computed
            sequence.computed += budget.take(start, len(sequence.tokens) - start)
            prefixes = self._publish(sequence, start)
            if self.states:
                sequence.slots = self.states.advance(sequence, prefixes)
            end = sequence.computed
            # A draft takes no block of its own, so it never preempts anyone.
            draft_end = min(end + len(sequence.draft), len(sequence.blocks) * BLOCK_SIZE)
            while len(sequence.tokens) <= end < draft_end and not budget.spent:
                end += budget.take(end, 1)
            step.append((sequence, range(start, end)))
        return step

    def keep(self, sequence: S, count: int) -> None:
        """Counts the last draft's accepted tokens as computed. They are known tokens by now."""
        sequence.computed += count
        self._publish(sequence, sequence.computed - count)

    def _blocks_needed(self, sequence: S) -> int:
        return math.ceil(len(sequence.tokens) / BLOCK_SIZE) - len(sequence.blocks)

    def _grow(self, sequence: S) -> None:
        if (needed := self._blocks_needed(sequence)) > 0:
            plenty = self.pool.free - needed - self.pool.size // 2
            sequence.blocks += self.pool.allocate(needed + min(SPARE_BLOCKS, max(0, plenty)))

    def _admit(self) -> bool:
        """Starts the first waiting sequence if all its known tokens fit."""
        if not self.waiting or len(self.running) >= self.max_running:
            return False
        sequence = next(iter(self.waiting))
        sequence.prefix = sequence.cache_salt or EMPTY_PREFIX
        reads = self.caches_prefixes and sequence.reads_prefix_cache
        hits = list(self.pool.match(sequence.tokens, sequence.prefix)) if reads else []
        prefixes = [serial for _, serial in hits]
        skipped = self.states.reusable(prefixes) if self.states else len(hits)
        shared = sum(self.pool.in_use(block) for block, _ in hits[:skipped])
        if skipped is None or self._blocks_needed(sequence) - shared > self.pool.free:
            return False
        if self.states:
            self.states.start(sequence, prefixes, skipped, len(sequence.tokens))
        for block, serial in hits[:skipped]:
            self.pool.share(block)
            sequence.blocks.append(block)
            sequence.prefix = serial
        sequence.computed = skipped * BLOCK_SIZE
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        del self.waiting[sequence]
        self.running.append(sequence)
        return True

    def _publish(self, sequence: S, start: int) -> dict[int, int]:
        """Adds full blocks to the prefix cache, and returns their serial numbers by prefix length.

        The step that fills a block may already share it, because attention writes before it reads.
        """
        prefixes = {}
        if self.caches_prefixes:
            for index in range(start // BLOCK_SIZE, sequence.computed // BLOCK_SIZE):
                block, end = sequence.blocks[index], (index + 1) * BLOCK_SIZE
                tokens = sequence.tokens[end - BLOCK_SIZE : end]
                sequence.prefix = prefixes[end] = self.pool.publish(block, sequence.prefix, tokens)
        return prefixes

    def _preempt_newest(self) -> None:
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _release(self, sequence: S) -> None:
        self.pool.release(sequence.blocks)
        if self.states:
            self.states.release(sequence)
        sequence.blocks, sequence.computed = [], 0
