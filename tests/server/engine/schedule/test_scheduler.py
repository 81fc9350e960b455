"""The scheduler and the block pool, with a dictionary in place of the model."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from corelm.configs.engine import BLOCK_SIZE
from corelm.model.load.slots import WindowPool
from corelm.model.load.windows import window_blocks_per_sequence, window_blocks_per_step
from corelm.server.engine.schedule.blocks import BlockPool
from corelm.server.engine.schedule.recurrent import RecurrentScheduler
from corelm.server.engine.schedule.scheduler import Schedulable, Scheduler
from corelm.server.engine.schedule.states import StatePool
from corelm.server.engine.schedule.token_budget import TokenBudget
from corelm.server.engine.schedule.windows import WindowedScheduler

ARRIVALS = st.tuples(
    st.integers(0, 2),  # which family of prompts
    st.integers(1, 130),  # prompt length
    st.integers(1, 60),  # new tokens
    st.integers(0, 20),  # steps until the next arrival
    st.none() | st.integers(0, 40),  # steps until it is aborted
    st.integers(1, 4),  # sequences
)


class Simulation:
    """Each cache slot remembers the tokens that produced it, so any wrong reuse shows."""

    def __init__(self, blocks, max_running, budget, caches, states, window=0, spare_blocks=0):
        settings = BlockPool(blocks), min(max_running, budget), caches
        self.scheduler, self.window = Scheduler(*settings), window or 10**6
        if states:
            self.scheduler = RecurrentScheduler(StatePool(states), *settings)
        self.window_table = torch.arange(blocks)
        if window:
            pool = WindowPool(
                window_blocks_per_sequence(window) + window_blocks_per_step(budget) + spare_blocks,
                self.window_table,
            )
            self.scheduler = WindowedScheduler(pool, window, budget, *settings)
        self.states = {}
        self.budget = budget
        self.slots = {}
        self.final_length = {}
        self.abort_at = {}
        self.clock = self.passed_over = 0
        self.oldest = None

    def add(self, family, length, new_tokens, abort_after, count=1):
        request = object()
        for _ in range(count):
            sequence = Schedulable([family * (i > 40) for i in range(length)], request)
            self.final_length[sequence] = length + new_tokens
            self.abort_at[sequence] = None if abort_after is None else self.clock + abort_after
            self.scheduler.add(sequence)
        return sequence

    def steps_to_a_token(self, sequence):
        length, start = len(sequence.tokens), self.clock
        while len(sequence.tokens) == length:
            self.step()
        return self.clock - start

    def step(self):
        for sequence in [s for s in self.final_length if self.abort_at[s] == self.clock]:
            self.end(sequence)
        self.clock += 1
        step = self.scheduler.schedule(TokenBudget(self.budget)).items()
        assert sum(len(positions) for _, positions in step) <= self.budget
        oldest = next(iter(self.final_length), None)
        is_passed_over = oldest is self.oldest and oldest and oldest not in dict(step)
        self.oldest, self.passed_over = oldest, self.passed_over + 1 if is_passed_over else 0
        assert self.passed_over <= 3, "the oldest must keep advancing"
        self.window_block_of = self.window_table.tolist()
        if isinstance(self.scheduler, RecurrentScheduler):
            self.run_states(step)
        for sequence, positions in step:
            for position in positions:
                self.slots[self.slot(sequence, position)] = sequence.tokens[: position + 1]
        for sequence, positions in step:
            for position in range(max(0, positions.start + 1 - self.window), positions.stop):
                assert self.slots[self.slot(sequence, position)] == sequence.tokens[: position + 1]
            if positions.stop == len(sequence.tokens):
                sequence.tokens.append(sum(sequence.tokens) % 3)
                if len(sequence.tokens) == self.final_length[sequence]:
                    self.end(sequence)

    def run_states(self, step):
        written = [slot for s, _ in step for slot in (s.slots.target, *s.slots.snapshots.values())]
        borrowed = {s.slots.source for s, _ in step if s.slots.source != s.slots.target}
        assert len(set(written)) == len(written) and not borrowed & set(written)
        for sequence, positions in step:
            source, target, snapshots = sequence.slots
            assert not positions.start or self.states[source] == sequence.tokens[: positions.start]
            self.states[target] = sequence.tokens[: positions.stop]
            for length, slot in snapshots.items():
                assert length - 1 in positions
                self.states[slot] = sequence.tokens[:length]

    def slot(self, sequence, position):
        return self.window_block_of[sequence.blocks[position // BLOCK_SIZE]], position % BLOCK_SIZE

    def end(self, sequence):
        self.scheduler.remove(sequence)
        del self.final_length[sequence]


@given(
    st.lists(ARRIVALS, min_size=1, max_size=12),
    st.integers(6, 12),
    st.integers(1, 6),
    st.integers(2, 200),
    st.booleans(),
    st.sampled_from([(0,), (0,), (2,), (3,), (9,), (0, 1), (0, 40), (0, 40, 6), (0, 64, 20)]),
)
def test_nothing_leaks_or_is_misread_and_no_one_starves(
    arrivals, blocks, running, budget, caches, kind
):
    simulation, (states, *window) = Simulation(blocks, running, budget, caches, *kind), kind
    for family, length, new_tokens, pause, abort_after, count in arrivals:
        simulation.add(family, length, new_tokens, abort_after, count)
        for _ in range(pause):
            simulation.step()
    while simulation.final_length:
        simulation.step()
    assert simulation.scheduler.pool.free == blocks
    assert not window or simulation.scheduler.usage() == 0
    if states:
        simulation.step()
        assert simulation.scheduler.states.slots.free == states


@pytest.mark.parametrize(
    ("blocks", "states", "large"),
    [
        (999, 0, [(3, 20, 60, None, 128)]),  # all of max_num_seqs
        (999, 9, [(3, 20, 60, None, 128)]),  # every state
        (20, 0, [(3, 20, 60, None, 128)]),  # every block
        (999, 0, [(3, 2000, 2, None)]),  # a long prompt
        (30, 0, [(3, 400, 200, None), (4, 600, 2, None)]),  # a prompt that does not fit yet
    ],
)
def test_a_short_request_passes_a_large_one_which_still_ends(blocks, states, large):
    simulation = Simulation(blocks, 128, 192, True, states)
    for request in large:
        simulation.add(*request)
    for _ in range(4):
        simulation.step()
    others = set(simulation.final_length)
    while others & simulation.final_length.keys():
        assert simulation.steps_to_a_token(simulation.add(5, 30, 2, None)) <= 3
        assert simulation.clock < 3000


def test_a_short_request_shares_no_step_with_a_long_chunk():
    simulation = Simulation(999, 9, 192, True, 0)
    long = simulation.add(3, 2000, 2, None)
    simulation.step()
    assert simulation.steps_to_a_token(simulation.add(5, 30, 1, None)) == 1
    assert long.computed == 192
    simulation.step()
    assert long.computed == 384


def test_blocks_behind_a_window_are_freed_and_stay_cached_until_needed():
    simulation = Simulation(999, 9, 64, True, 0, 100, 4)
    simulation.add(1, 2000, 100, None)
    while simulation.final_length:
        simulation.step()
    again, start = simulation.add(1, 2000, 1, None), simulation.add(1, 500, 1, None)
    while simulation.final_length:
        simulation.step()
    assert simulation.scheduler.window_pool.size == 13
    assert (again.cached_tokens, start.cached_tokens) == (1984, 0)


def test_a_held_request_gives_up_its_blocks_and_goes_on_later():
    simulation = Simulation(20, 9, 999, True, 0)
    held = simulation.add(3, 600, 5, None)
    simulation.step()
    simulation.scheduler.hold(held.owner, True)
    assert simulation.steps_to_a_token(simulation.add(4, 60, 1, None)) <= 2
    simulation.scheduler.hold(held.owner, False)
    assert simulation.steps_to_a_token(held) == 1


def test_requests_that_arrive_together_read_their_shared_prefix_once():
    simulation = Simulation(999, 9, 64, True, 0)
    sequences = [simulation.add(1, 330, 2, None) for _ in range(3)]
    while simulation.final_length:
        simulation.step()
    assert [sequence.cached_tokens for sequence in sequences] == [0, 320, 320]


def test_choices_of_one_prompt_wait_for_its_snapshot():
    simulation = Simulation(99, 9, 500, True, 9)
    for _ in range(3):
        simulation.add(1, 130, 5, None)
    simulation.step()
    simulation.step()
    assert [sequence.cached_tokens for sequence in simulation.final_length] == [0, 128, 128]


@pytest.mark.parametrize(("slots", "talks"), [(2, 1), (12, 4), (24, 8), (40, 8)])
def test_replies_do_not_push_out_the_snapshots_of_prompts(slots, talks):
    simulation = Simulation(999, talks, 200, True, slots)
    for family in range(talks):
        simulation.add(3 + family, 130, 70, None)
    while simulation.final_length:
        simulation.step()
    for family in range(talks):
        simulation.add(3 + family, 127, 1, None)
    second_turns = list(simulation.final_length)
    for sequence in second_turns:
        sequence.tokens += [1] * 60
        simulation.final_length[sequence] += 60
    while simulation.final_length:
        simulation.step()
    assert [sequence.cached_tokens for sequence in second_turns] == [96] * talks


def test_colliding_hashes_share_nothing():
    assert hash((-1,) * BLOCK_SIZE) == hash((-2,) * BLOCK_SIZE)
    pool = BlockPool(2)
    pool.publish(*pool.allocate(1), 0, [-1] * BLOCK_SIZE)
    assert len(list(pool.match([-1] * 40, 0))) == 1
    assert list(pool.match([-2] * 40, 0)) == []
