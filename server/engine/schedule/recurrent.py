"""The scheduler for a model with recurrent layers, whose sequences also need a state slot."""

from corelm.server.engine.schedule.blocks import BlockPool
from corelm.server.engine.schedule.fairness import SequenceGroup
from corelm.server.engine.schedule.scheduler import Hits, S, Scheduler
from corelm.server.engine.schedule.states import StatePool
from corelm.server.engine.schedule.token_budget import TokenBudget


class RecurrentScheduler(Scheduler[S]):
    def __init__(
        self, states: StatePool, pool: BlockPool, max_running: int, caches_prefixes: bool
    ) -> None:
        self.states = states
        if states.slots.size > 1:  # one stays free, so that a sequence can start from a snapshot
            max_running = min(max_running, states.slots.size - 1)
        super().__init__(pool, max_running, caches_prefixes)

    def clear(self) -> None:
        super().clear()
        self.states.clear()

    def schedule(self, budget: TokenBudget) -> dict[S, range]:
        self.states.end_step()
        return super().schedule(budget)

    def keep(self, sequence: S, count: int) -> None:
        super().keep(sequence, count)
        self.states.roll_back(sequence, sequence.computed)

    def _advance(self, sequence: S, budget: TokenBudget) -> range:
        start = sequence.computed
        sequence.computed += budget.take(start, sequence.uncomputed)
        sequence.slots = self.states.advance(sequence, self._publish(sequence, start))
        return range(start, sequence.computed)

    def _take_draft(self, sequence: S, most: int, budget: TokenBudget) -> range:
        most = min(most, self.states.room_for_draft(sequence.slots, sequence.computed))
        positions = super()._take_draft(sequence, most, budget)
        sequence.slots = self.states.snapshot_draft(sequence, sequence.slots, positions)
        return positions

    def _start(self, group: SequenceGroup[S], hits: Hits) -> S | None:
        """A cached prefix is reused only as far as its last snapshot."""
        prefixes = [serial for _, serial in hits]
        if (skipped := self.states.reusable(prefixes)) is None:
            return None
        if sequence := super()._start(group, hits[:skipped]):
            self.states.start(sequence, prefixes, skipped, len(sequence.tokens))
        return sequence

    def _stop(self, sequence: S) -> None:
        super()._stop(sequence)
        self.states.release(sequence)
