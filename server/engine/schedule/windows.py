"""The scheduler for sliding-window layers, which have their own block pool (model/load/windows.py).

A sequence holds window blocks only for its window and its next tokens. A full one is published
under the serial number of its prefix, and stays cached behind the window until it is evicted.
"""

import math
from collections.abc import Sequence
from typing import Any

from corelm.configs.engine import BLOCK_SIZE
from corelm.model.load.slots import WindowPool
from corelm.model.load.windows import AHEAD, window_blocks_per_sequence, window_blocks_per_step
from corelm.server.engine.schedule.scheduler import SPARE_BLOCKS, Hits, S, Scheduler
from corelm.server.engine.schedule.states import SlotPool
from corelm.server.engine.schedule.token_budget import TokenBudget


class WindowedScheduler(Scheduler[S]):
    """A sequence runs only if the pool can reserve all the window blocks that it may need."""

    def __init__(self, pool: WindowPool, window: int, step_tokens: int, *settings: Any) -> None:
        self.window_pool, self.window = SlotPool(pool.size), window
        self._table = pool.table.numpy()
        self._most_per_sequence = window_blocks_per_sequence(window)
        self._capacity = pool.size - window_blocks_per_step(step_tokens)
        super().__init__(*settings)

    def clear(self) -> None:
        super().clear()
        self.window_pool.clear()
        self._held: dict[S, dict[int, int]] = {}  # window blocks, by index in the block table

    def usage(self) -> float:
        return max(super().usage(), 1 - self.window_pool.free / self.window_pool.size)

    def schedule(self, budget: TokenBudget) -> dict[S, range]:
        for sequence in self.running:
            self._release_behind(sequence)
        return super().schedule(budget)

    def keep(self, sequence: S, count: int) -> None:
        self._release_behind(sequence)
        super().keep(sequence, count)

    def blocks_in_window(self, blocks: int) -> int:
        """How many of so many full blocks the next token sees."""
        return blocks - self._first_needed(blocks * BLOCK_SIZE)

    def _first_needed(self, computed: int) -> int:
        return max(0, computed + 1 - self.window) // BLOCK_SIZE

    def _release_behind(self, sequence: S) -> None:
        held, first = self._held[sequence], self._first_needed(sequence.computed)
        while held and (index := next(iter(held))) < first:
            self.window_pool.release([held.pop(index)])

    def _hold_ahead(self, sequence: S) -> None:
        held, blocks = self._held[sequence], sequence.blocks
        first = next(reversed(held)) + 1 if held else sequence.computed // BLOCK_SIZE
        end = min(len(blocks), math.ceil((sequence.computed + AHEAD) / BLOCK_SIZE))
        for index, window_block in enumerate(self.window_pool.allocate(end - first), first):
            held[index] = self._table[blocks[index]] = window_block

    def _fits(self, sequence: S, shared: int = 0, leaving: Sequence[S] = ()) -> bool:
        counts = [len(other.blocks) for other in {*self.running} - {sequence, *leaving}]
        counts.append(math.ceil(len(sequence.tokens) / BLOCK_SIZE) + SPARE_BLOCKS)
        has_room = sum(min(count, self._most_per_sequence) for count in counts) <= self._capacity
        return has_room and super()._fits(sequence, shared, leaving)

    def _hits(self, sequence: S) -> Hits:
        """The longest cached prefix whose last window is cached too."""
        hits, usable, gap = super()._hits(sequence), 0, -1
        for index, (_, serial) in enumerate(hits):
            gap = index if self.window_pool.find(serial) is None else gap
            usable = index + 1 if gap < self._first_needed((index + 1) * BLOCK_SIZE) else usable
        return hits[:usable]

    def _grow(self, sequence: S) -> None:
        if sequence not in self._held:  # it is being admitted, and has the blocks of its hits
            held = self._held[sequence] = {}
            hits = [*enumerate(self._hits(sequence))]
            for index, (block, serial) in hits[self._first_needed(sequence.computed) :]:
                window_block = self.window_pool.find(serial)
                assert window_block is not None
                self.window_pool.share(window_block)
                held[index] = self._table[block] = window_block
        super()._grow(sequence)
        self._hold_ahead(sequence)

    def _publish(self, sequence: S, start: int) -> dict[int, int]:
        self._hold_ahead(sequence)
        prefixes = super()._publish(sequence, start)
        for end, serial in prefixes.items():
            self.window_pool.publish(self._held[sequence][end // BLOCK_SIZE - 1], serial, ())
        return prefixes

    def _stop(self, sequence: S) -> None:
        super()._stop(sequence)
        self.window_pool.release([*self._held.pop(sequence).values()])
