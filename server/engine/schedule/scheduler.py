"""Decides which sequences compute how many tokens in each step. It sees only integers.

Some of a sequence's known tokens are not computed yet, and a step divides its token budget among
those. This one rule covers chunked prefill, decode, prefix cache hits and preemption. A speculative
draft is computed after the known tokens, and counts only once it has been accepted.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from corelm.configs.engine import BLOCK_SIZE
from corelm.model.run.batch import Slots
from corelm.server.engine.schedule.blocks import BlockPool, Prefix
from corelm.server.engine.schedule.fairness import (
    SequenceGroup,
    assign_quotas,
    first_victim,
    victims_for,
)
from corelm.server.engine.schedule.token_budget import TokenBudget

# Allocated in advance while half the pool is free, so that a sequence's blocks are adjacent.
SPARE_BLOCKS = 7

Hits = list[tuple[int, int]]  # a prefix's cached blocks, each with its serial number


@dataclass(eq=False)
class Schedulable:
    tokens: list[int]
    owner: Hashable  # its request
    reads_prefix_cache: bool = True
    cache_salt: str | None = None
    is_long: bool = True  # under LongRoPE, short and long texts share no prefix
    is_paused: bool = False  # it keeps its blocks, but computes nothing in this step
    draft: list[int] = field(default_factory=list)
    computed: int = 0
    blocks: list[int] = field(default_factory=list)
    slots: Slots = field(default_factory=Slots)  # for its latest chunk
    prefix: Prefix = 0  # the serial number of its full blocks so far
    cached_tokens: int | None = None  # prefix cache hits when it was first admitted
    expected_prefill: int | None = None  # while it waits: its tokens less the hits when first seen

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def first_prefix(self) -> Prefix:
        return self.cache_salt, self.is_long


S = TypeVar("S", bound=Schedulable)


class Scheduler(Generic[S]):
    """Schedules requests fairly. Any one sequence must fit in the pool on its own."""

    def __init__(self, pool: BlockPool, max_running: int, caches_prefixes: bool) -> None:
        self.pool = pool
        self.max_running = max_running
        self.caches_prefixes = caches_prefixes
        self.preemptions = 0
        # It may add a sequence's prefix to the cache, before it starts. False means not yet.
        self.restore: Callable[[S], bool] = bool
        self.before_release: Callable[[], object] = bool  # of any sequence's blocks
        self.clear()

    def clear(self) -> None:
        self.before_release()
        self.groups: dict[Hashable, SequenceGroup[S]] = {}  # oldest first
        self.running: list[S] = []
        self.waiting: set[S] = set()
        self._eligible: list[SequenceGroup[S]] = []  # those with a quota; empty if it is stale
        self._blocked: set[SequenceGroup[S]] = set()  # their next sequence does not fit yet
        self._starved: list[SequenceGroup[S]] = []  # blocked, with no sequence running
        self._oldest_is_due = False
        self.pool.clear()

    def add(self, sequence: S) -> None:
        self.groups.setdefault(sequence.owner, SequenceGroup()).waiting.append(sequence)
        self.waiting.add(sequence)
        self._eligible = []

    def remove(self, sequence: S) -> None:
        group = self.groups[sequence.owner]
        if sequence in self.waiting:
            self.waiting.remove(sequence)
            group.waiting.remove(sequence)
        else:
            self._stop(sequence)
        if not group:
            del self.groups[sequence.owner]
        self._eligible = []
        self._blocked.clear()

    def hold(self, owner: Hashable, is_held: bool) -> None:
        """A held request computes nothing, and is the first to be preempted."""
        if group := self.groups.get(owner):
            group.is_held, self._eligible = is_held, []
            self._blocked.clear()

    def restart(self, sequence: S) -> None:
        """Puts it back in the queue, to recompute whatever the prefix cache does not have."""
        self._stop(sequence)
        sequence.expected_prefill = None
        self.groups[sequence.owner].waiting.appendleft(sequence)
        self.waiting.add(sequence)
        self._blocked.clear()

    def usage(self) -> float:
        return 1 - self.pool.free / self.pool.size

    def schedule(self, budget: TokenBudget) -> dict[S, range]:
        """The positions that each sequence computes. Known ones count as computed from now on.

        Decoding comes first, then prefill, and drafts get what is left.
        """
        self._enforce_quotas()
        self._grow_running()
        while self._starved:
            self._make_room(self._starved.pop(0))
        step: dict[S, range] = {}
        for sequence in (s for group in self._eligible if not group.is_held for s in group.running):
            if sequence.uncomputed == 1 and not (sequence.is_paused or budget.spent):
                step[sequence] = self._advance(sequence, budget)
        if self.waiting or len(step) < len(self.running):
            self._prefill(step, budget)
        for sequence, positions in step.items():
            if sequence.draft and not sequence.uncomputed:
                draft = self._take_draft(sequence, len(sequence.draft), budget)
                step[sequence] = range(positions.start, draft.stop)
        return step

    def keep(self, sequence: S, count: int) -> None:
        """Counts the last draft's accepted tokens as computed. They are known tokens by now."""
        sequence.computed += count
        self._publish(sequence, sequence.computed - count)

    def _enforce_quotas(self) -> None:
        if not self._eligible:
            self._eligible = assign_quotas(self.groups.values(), self.max_running)
            for group in self._eligible:
                while len(group.running) > group.quota:
                    self._preempt(group)

    def _grow_running(self) -> None:
        """Gives each sequence blocks for its new tokens."""
        for sequence in [s for s in self.running if self._blocks_needed(s) > 0]:
            while sequence.blocks and not self._fits(sequence):
                self._preempt(victim := first_victim(self._eligible))
                self._blocked.add(victim)
            if sequence.blocks:
                self._grow(sequence)

    def _make_room(self, starved: SequenceGroup[S]) -> None:
        """Preempts others to admit it, but only if that would free enough blocks."""
        if starved not in self._eligible or starved.running or starved.is_held:
            return
        victims = list(victims_for(starved, self._eligible))
        leaving = [s for group, count in Counter(victims).items() for s in group.running[-count:]]
        if self._fits(starved.waiting[0], leaving=leaving):
            while not self._admit(starved) and starved in self._blocked and victims:
                self._preempt(victims.pop(0))

    def _prefill(self, step: dict[S, range], budget: TokenBudget) -> None:
        """Shortest prompt first. To avoid starvation, the oldest request goes first if it got less
        than half of the last step's prefill."""
        budget.leave_room_for_prefill()
        backlogs = {s: n for s in self._eligible if (n := self._backlog(s))}
        oldest, taken = next(iter(backlogs), None), Counter[SequenceGroup[S] | None]()
        for group in sorted(
            backlogs, key=lambda s: 0 if s is oldest and self._oldest_is_due else backlogs[s]
        ):
            if group is oldest and taken and backlogs[group] > budget.tokens:
                continue  # its long chunk would delay the shorter prompts, so it gets the next step
            started = iter([s for s in group.running if s.uncomputed and not s.is_paused])
            while not budget.spent:
                sequence = next(started, None) or self._admit(group)
                if sequence is None:
                    break
                step[sequence] = self._advance(sequence, budget)
                taken[group] += len(step[sequence])
            if group in self._blocked and not group.running:
                self._starved.append(group)
        self._oldest_is_due = 2 * taken[oldest] < taken.total()

    def _backlog(self, group: SequenceGroup[S]) -> int:
        """Roughly how many tokens it has left to prefill, or 0 if it cannot prefill now."""
        if group.is_held:
            return 0
        tokens = sum(s.uncomputed for s in group.running if not s.is_paused)
        if len(group.running) < group.quota and group not in self._blocked:
            first = group.waiting[0]
            if first.expected_prefill is None:
                first.expected_prefill = len(first.tokens) - BLOCK_SIZE * len(self._hits(first))
            tokens += first.expected_prefill * len(group.waiting)
        return tokens

    def _advance(self, sequence: S, budget: TokenBudget) -> range:
        start = sequence.computed
        sequence.computed += budget.take(start, sequence.uncomputed)
        self._publish(sequence, start)
        return range(start, sequence.computed)

    def _take_draft(self, sequence: S, most: int, budget: TokenBudget) -> range:
        """The draft's positions. It gets no new block, so it never causes a preemption."""
        end = sequence.computed
        limit = min(end + most, len(sequence.blocks) * BLOCK_SIZE)
        while end < limit and not budget.spent:
            end += budget.take(end, 1)
        return range(sequence.computed, end)

    def _blocks_needed(self, sequence: S) -> int:
        return math.ceil(len(sequence.tokens) / BLOCK_SIZE) - len(sequence.blocks)

    def _fits(self, sequence: S, shared: int = 0, leaving: Sequence[S] = ()) -> bool:
        """Whether it fits, given `shared` blocks already in use, and after preempting `leaving`."""
        users = Counter(block for other in leaving for block in other.blocks)
        freed = sum(count == self.pool.users(block) for block, count in users.items())
        return self._blocks_needed(sequence) - shared <= self.pool.free + freed

    def _grow(self, sequence: S) -> None:
        needed = self._blocks_needed(sequence)
        plenty = self.pool.free - needed - self.pool.size // 2
        sequence.blocks += self.pool.allocate(needed + min(SPARE_BLOCKS, max(0, plenty)))

    def _hits(self, sequence: S) -> Hits:
        if not (self.caches_prefixes and sequence.reads_prefix_cache):
            return []
        return list(self.pool.match(sequence.tokens, sequence.first_prefix))

    def _admit(self, group: SequenceGroup[S]) -> S | None:
        """Starts its first waiting sequence, if its quota allows and all its known tokens fit."""
        if len(group.running) >= group.quota or not self.restore(group.waiting[0]):
            self._blocked.discard(group)
            return None
        return self._start(group, self._hits(group.waiting[0]))

    def _start(self, group: SequenceGroup[S], hits: Hits) -> S | None:
        sequence = group.waiting[0]
        if not self._fits(sequence, sum(self.pool.users(block) > 0 for block, _ in hits)):
            self._blocked.add(group)
            return None
        sequence.prefix = sequence.first_prefix
        for block, serial in hits:
            self.pool.share(block)
            sequence.blocks.append(block)
            sequence.prefix = serial
        sequence.computed = len(hits) * BLOCK_SIZE
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self._grow(sequence)
        self._blocked.discard(group)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        group.running.append(group.waiting.popleft())
        return sequence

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

    def _preempt(self, group: SequenceGroup[S]) -> None:
        self.restart(group.running[-1])
        self.preemptions += 1

    def _stop(self, sequence: S) -> None:
        self.before_release()
        self.running.remove(sequence)
        self.groups[sequence.owner].running.remove(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0
