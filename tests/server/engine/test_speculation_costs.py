"""What a guess is worth, on machines that are given by their times."""

import pytest

from corelm.server.engine.speculation.costs import Arithmetic, Costs


def run(costs, arithmetic, step_seconds, steps=100):
    """Drafts of 0 to 3 right guesses, as far as they seem worth checking. Returns their lengths."""
    lengths = []
    for step in range(steps):
        lengths.append(sum(costs.gain(1, depth) > 0 for depth in range(1, 1 + step % 4)))
        rows = costs.sequences * (1 + lengths[-1])
        arithmetic.record(step_seconds(rows), rows, is_prefill=False)
        costs.record(step_seconds(rows), 0, lengths[-1:] * costs.sequences, rows)
    return lengths


def after_prefill(row_seconds, sequences=1):
    arithmetic = Arithmetic()
    arithmetic.record(100 * row_seconds, 100, is_prefill=True)
    return Costs(sequences, arithmetic), arithmetic


@pytest.mark.parametrize("seconds", [0.01, 3])
def test_a_slow_model_speculates_as_a_fast_one_does(seconds):
    lengths = run(*after_prefill(seconds / 10), lambda rows: seconds * (0.9 + 0.1 * rows))
    assert lengths[-4:] == [0, 1, 2, 3]


def test_it_speculates_after_a_prompt_of_one_token():
    arithmetic = Arithmetic()
    arithmetic.record(1, 1, is_prefill=True)
    assert run(Costs(1, arithmetic), arithmetic, lambda rows: 0.9 + 0.1 * rows)[-1] == 3


def test_rows_that_cost_more_than_in_prefill_are_measured():
    """As with experts, where each row reads weights of its own."""
    costs, arithmetic = after_prefill(0.1)
    run(costs, arithmetic, lambda rows: 0.6 + 0.4 * rows, steps=300)
    assert costs.plain_seconds == pytest.approx(1, rel=0.15)
    assert costs.gain(0.25, 1) < 0 < costs.gain(0.5, 1)


def test_a_batch_that_is_bound_by_arithmetic_gets_no_drafts():
    costs, arithmetic = after_prefill(0.1, sequences=16)
    run(costs, arithmetic, lambda rows: 0.2 + 0.1 * rows)
    assert costs.gain(0.85, 1) < 0


def test_a_pause_of_the_process_is_soon_forgotten():
    costs, arithmetic = after_prefill(0.1)
    run(costs, arithmetic, lambda rows: 0.9 + 0.1 * rows)
    before = [costs.gain(0.5, depth) for depth in (1, 3)]
    arithmetic.record(3600, 100, is_prefill=True)
    costs.record(3600, 3600, [3], 4)
    run(costs, arithmetic, lambda rows: 0.9 + 0.1 * rows, steps=40)
    assert [costs.gain(0.5, depth) for depth in (1, 3)] == pytest.approx(before, abs=0.05)
