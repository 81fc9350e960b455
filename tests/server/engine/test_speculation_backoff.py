"""When a draft model is asked, on a simulated clock and with the real measurement of costs."""

from types import SimpleNamespace

import pytest

from corelm import SamplingParams
from corelm.server.engine import engine as engine_module
from corelm.server.engine.speculation import draft_model, speculator
from tests.checkpoints import eager, random_tokens


class Simulation:
    """A step takes 1 s and 0.1 s for each further row, and the draft model a fifth of that. It has
    the served model's weights, so its guesses are right unless `spoil` changes them."""

    def __init__(self, folder, monkeypatch):
        self.now, self.pause, self.spoil = 0, 0, None
        clock = SimpleNamespace(monotonic=lambda: self.now, perf_counter=lambda: self.now)
        for module in (engine_module, draft_model, speculator):
            monkeypatch.setattr(module, "time", clock)
        self.engine = eager(folder, speculative_config={"model": str(folder)})._engine
        del self.engine.speculator.drafters[:-1]
        [drafter] = self.engine.speculator.drafters
        drafter._relative_cost = drafter._relative_size = 0.2
        self._time(self.engine.runner, 1)
        self._time(drafter.runner, 0.2)

    def _time(self, runner, scale):
        def run(jobs, real_run=runner.run):
            real_run(jobs)
            rows = sum(len(job.chunk.token_ids) for job in jobs)
            self.now, self.pause = self.now + scale * (0.9 + 0.1 * rows) + self.pause, 0
            for job in jobs if self.spoil and scale < 1 else ():
                self.spoil(job)

        runner.run = run

    def speed(self, prompt_length, tokens, spoil=None):
        """Of decoding, over that without speculation."""
        self.spoil, engine = spoil, self.engine
        params = SamplingParams(max_tokens=tokens, seed=1, ignore_eos=True)
        engine.add(engine.validator.request([random_tokens(prompt_length, tokens)], params))
        while not engine.step():
            pass
        start = self.now
        while not engine.is_idle:
            engine.step()
        return (tokens - 1) / (self.now - start)


def wrong(job):
    job.token_ids = [token ^ 1 for token in job.token_ids]


def not_finite(job):
    job.token_ids, job.scores, job.failed = [], [], True


@pytest.fixture
def simulation(tiny, monkeypatch):
    return Simulation(tiny, monkeypatch)


@pytest.mark.parametrize("spoil", [wrong, not_finite])
def test_a_useless_draft_model_costs_under_three_percent(simulation, spoil, caplog):
    assert simulation.speed(30, 400, spoil) > 0.97
    assert simulation.speed(30, 401, spoil) > 0.97
    assert caplog.text.count("not finite") == (spoil is not_finite)


def test_a_good_draft_model_outlasts_a_bad_spell(simulation):
    for tokens in range(440, 450):
        assert simulation.speed(20, tokens) > 2
    simulation.speed(30, 30, wrong)
    assert simulation.speed(100, 200) > 2


def test_a_draft_model_that_started_badly_comes_back(simulation):
    simulation.speed(30, 30, wrong)
    assert max(simulation.speed(20, tokens) for tokens in range(150, 154)) > 2


def test_a_pause_in_the_first_prefill_does_not_stop_drafting(simulation):
    simulation.pause = 100
    assert simulation.speed(30, 200) > 2
