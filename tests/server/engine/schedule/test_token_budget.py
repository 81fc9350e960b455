from corelm.server.engine.schedule.token_budget import STEP_SECONDS, TokenBudgetTuner


def test_chunks_are_sized_to_the_machine_while_streams_wait():
    tuner, speed, position, longest = TokenBudgetTuner(2048, depth_scale=4000), 150, 0, 0
    while position < 30000:
        budget = tuner.budget(is_decoding=True)
        assert budget.take(100, 1) == 1
        position += budget.take(position, 30000 - position)
        tuner.record(budget, budget.work_done / speed)
        longest = max(longest, budget.work_done / speed)
    assert 0.8 * STEP_SECONDS < longest < 1.1 * STEP_SECONDS
    assert tuner.budget(is_decoding=False).take(0, 5000) > 900
