"""Decides which sequences compute how many tokens in each step. It sees only integers.

Some of a sequence's known tokens are not computed yet, and a step shares its token budget among
those. This one rule covers chunked prefill, decode, prefix cache hits and preemption. A speculative
draft is computed after the known tokens, and counts only once it has been accepted.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from corelm.configs.engine import BLOCK_SIZE
from corelm.model.run.batch import Slots
from corelm.server.engine.schedule.blocks import BlockPool, Prefix
from corelm.server.engine.schedule.shares import Share, divide_seats, first_to_yield, yielding_to
from corelm.server.engine.schedule.states import StatePool
from corelm.server.engine.schedule.token_budget import TokenBudget

# Allocated in advance while half the pool is free, so that a sequence's blocks are adjacent.
SPARE_BLOCKS = 7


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
    """Shares seats and steps among requests. Any one sequence must fit in the pool on its own."""

    def __init__(
        self, pool: BlockPool, max_running: int, caches_prefixes: bool, state_slots: int = 0
    ) -> None:
        self.pool = pool
        self.states = StatePool(state_slots) if state_slots else None
        # One slot stays free, so that a sequence with a seat can start from a snapshot.
        self.max_running = min(max_running, state_slots - 1) if state_slots > 1 else max_running
        self.caches_prefixes = caches_prefixes
        self.preemptions = 0
        self.clear()

    def clear(self) -> None:
        self.shares: dict[Hashable, Share[S]] = {}  # oldest first
        self.running: list[S] = []
        self.waiting: set[S] = set()
        self._seated: list[Share[S]] = []  # empty until seats are divided again
        self._blocked: set[Share[S]] = set()  # their next sequence does not fit until another ends
        self._claimants: list[Share[S]] = []  # blocked in the last step, with no sequence running
        self._oldest_is_due = False
        self.pool.clear()
        if self.states:
            self.states.clear()

    def add(self, sequence: S) -> None:
        self.shares.setdefault(sequence.owner, Share()).waiting.append(sequence)
        self.waiting.add(sequence)
        self._seated = []

    def remove(self, sequence: S) -> None:
        share = self.shares[sequence.owner]
        if sequence in self.waiting:
            self.waiting.remove(sequence)
            share.waiting.remove(sequence)
        else:
            self._stop(sequence)
        if not share:
            del self.shares[sequence.owner]
        self._seated = []
        self._blocked.clear()

    def hold(self, owner: Hashable, is_held: bool) -> None:
        """A held request computes nothing, and is the first to lose its seats and its blocks."""
        if share := self.shares.get(owner):
            share.is_held, self._seated = is_held, []
            self._blocked.clear()

    def restart(self, sequence: S) -> None:
        """It is computed again, as far as the prefix cache does not have it."""
        self._stop(sequence)
        sequence.expected_prefill = None
        self.shares[sequence.owner].waiting.appendleft(sequence)
        self.waiting.add(sequence)
        self._blocked.clear()

    def usage(self) -> float:
        return 1 - self.pool.free / self.pool.size

    def active(self) -> list[S]:
        return [s for s in self.running if not self.shares[s.owner].is_held]

    def schedule(self, budget: TokenBudget) -> dict[S, range]:
        """The positions that each sequence computes. Known ones count as computed from now on.

        Decoding comes first, then prefill, and drafts get what is left.
        """
        if self.states:
            self.states.end_step()
        self._seat()
        self._grow_running()
        while self._claimants:
            self._make_room(self._claimants.pop(0))
        step: dict[S, range] = {}
        for sequence in (s for share in self._seated if not share.is_held for s in share.running):
            if sequence.uncomputed == 1 and not (sequence.is_paused or budget.spent):
                step[sequence] = self._advance(sequence, budget)
        if self.waiting or len(step) < len(self.running):
            self._prefill(step, budget)
        for sequence, positions in step.items():
            if sequence.draft and not sequence.uncomputed:
                step[sequence] = self._with_draft(sequence, positions, budget)
        return step

    def keep(self, sequence: S, count: int) -> None:
        """Counts the last draft's accepted tokens as computed. They are known tokens by now."""
        sequence.computed += count
        if self.states:
            self.states.roll_back(sequence, sequence.computed)
        self._publish(sequence, sequence.computed - count)

    def _seat(self) -> None:
        if not self._seated:
            self._seated = divide_seats(self.shares.values(), self.max_running)
            for share in self._seated:
                while len(share.running) > share.seats:
                    self._preempt(share)

    def _grow_running(self) -> None:
        """Gives each sequence blocks for its new tokens."""
        for sequence in [s for s in self.running if self._blocks_needed(s) > 0]:
            while sequence.blocks and not self._fits(sequence):
                self._preempt(victim := first_to_yield(self._seated))
                self._blocked.add(victim)
            if sequence.blocks:
                self._grow(sequence)

    def _make_room(self, claimant: Share[S]) -> None:
        """Preempts others for it, but only if that can be enough."""
        if claimant not in self._seated or claimant.running or claimant.is_held:
            return
        victims = list(yielding_to(claimant, self._seated))
        leaving = [s for share, count in Counter(victims).items() for s in share.running[-count:]]
        if self._fits(claimant.waiting[0], leaving=leaving):
            while not self._admit(claimant) and victims:
                self._preempt(victims.pop(0))

    def _prefill(self, step: dict[S, range], budget: TokenBudget) -> None:
        """The request with the least to read goes first, so that a short one never waits long. But
        the oldest goes first after a step of which it got less than half, so that none starves."""
        budget.leave_room_for_prefill()
        backlogs = {s: n for s in self._seated if (n := self._backlog(s))}
        oldest, taken = next(iter(backlogs), None), Counter[Share[S] | None]()
        for share in sorted(
            backlogs, key=lambda s: 0 if s is oldest and self._oldest_is_due else backlogs[s]
        ):
            if share is oldest and taken and backlogs[share] > budget.tokens:
                continue  # its chunk would hold up those that overtook it, so it gets the next step
            started = iter([s for s in share.running if s.uncomputed and not s.is_paused])
            while not budget.spent:
                sequence = next(started, None) or self._admit(share)
                if sequence is None:
                    break
                step[sequence] = self._advance(sequence, budget)
                taken[share] += len(step[sequence])
            if share in self._blocked and not share.running:
                self._claimants.append(share)
        self._oldest_is_due = 2 * taken[oldest] < taken.total()

    def _backlog(self, share: Share[S]) -> int:
        """Roughly how many tokens it has to read, if it can read any now."""
        if share.is_held:
            return 0
        tokens = sum(s.uncomputed for s in share.running if not s.is_paused)
        if len(share.running) < share.seats and share not in self._blocked:
            first = share.waiting[0]
            if first.expected_prefill is None:
                first.expected_prefill = len(first.tokens) - BLOCK_SIZE * len(self._hits(first))
            tokens += first.expected_prefill * len(share.waiting)
        return tokens

    def _advance(self, sequence: S, budget: TokenBudget) -> range:
        start = sequence.computed
        sequence.computed += budget.take(start, sequence.uncomputed)
        prefixes = self._publish(sequence, start)
        if self.states:
            sequence.slots = self.states.advance(sequence, prefixes)
        return range(start, sequence.computed)

    def _with_draft(self, sequence: S, positions: range, budget: TokenBudget) -> range:
        """A draft takes no block of its own, so it never preempts anyone."""
        end = positions.stop
        draft_end = min(end + len(sequence.draft), len(sequence.blocks) * BLOCK_SIZE)
        if self.states:
            draft_end = min(draft_end, end + self.states.room_for_draft(sequence.slots, end))
        while end < draft_end and not budget.spent:
            end += budget.take(end, 1)
        if self.states:
            sequence.slots = self.states.snapshot_draft(
                sequence, sequence.slots, range(positions.stop, end)
            )
        return range(positions.start, end)

    def _blocks_needed(self, sequence: S) -> int:
        return math.ceil(len(sequence.tokens) / BLOCK_SIZE) - len(sequence.blocks)

    def _fits(self, sequence: S, shared: int = 0, leaving: Sequence[S] = ()) -> bool:
        """If `shared` of its blocks are others' too, and those that are `leaving` have left."""
        users = Counter(block for other in leaving for block in other.blocks)
        freed = sum(count == self.pool.users(block) for block, count in users.items())
        return self._blocks_needed(sequence) - shared <= self.pool.free + freed

    def _grow(self, sequence: S) -> None:
        needed = self._blocks_needed(sequence)
        plenty = self.pool.free - needed - self.pool.size // 2
        sequence.blocks += self.pool.allocate(needed + min(SPARE_BLOCKS, max(0, plenty)))

    def _hits(self, sequence: S) -> list[tuple[int, int]]:
        if not (self.caches_prefixes and sequence.reads_prefix_cache):
            return []
        return list(self.pool.match(sequence.tokens, sequence.first_prefix))

    def _admit(self, share: Share[S]) -> S | None:
        """Starts its first waiting sequence, if it has a seat and all its known tokens fit."""
        if len(share.running) >= share.seats:
            return None
        sequence = share.waiting[0]
        sequence.prefix, hits = sequence.first_prefix, self._hits(sequence)
        prefixes = [serial for _, serial in hits]
        skipped = self.states.reusable(prefixes) if self.states else len(hits)
        if skipped is None:
            return None
        if not self._fits(sequence, sum(self.pool.users(block) > 0 for block, _ in hits[:skipped])):
            self._blocked.add(share)
            return None
        if self.states:
            self.states.start(sequence, prefixes, skipped, len(sequence.tokens))
        for block, serial in hits[:skipped]:
            self.pool.share(block)
            sequence.blocks.append(block)
            sequence.prefix = serial
        sequence.computed = skipped * BLOCK_SIZE
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self._grow(sequence)
        self._blocked.discard(share)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        share.running.append(share.waiting.popleft())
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

    def _preempt(self, share: Share[S]) -> None:
        self.restart(share.running[-1])
        self.preemptions += 1

    def _stop(self, sequence: S) -> None:
        self.running.remove(sequence)
        self.shares[sequence.owner].running.remove(sequence)
        self.pool.release(sequence.blocks)
        if self.states:
            self.states.release(sequence)
        sequence.blocks, sequence.computed = [], 0
