"""The engine: loads a model, takes requests, and advances them one step at a time."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from corelm.configs.engine import EngineConfig
from corelm.configs.machine import Machine
from corelm.configs.threads import plan_threads
from corelm.model.load.memory import NOTHING, Footprint
from corelm.model.load.plan import depth_scale, plan_model
from corelm.model.prepared.cache import PreparedCache
from corelm.model.run.early import EarlyRunner
from corelm.model.run.prefill_replay import replay_prefill
from corelm.model.start import start_model
from corelm.ops.runtime.threads import Team
from corelm.server.engine.bounded_executor import BoundedExecutor
from corelm.server.engine.constraints import pause_for_grammars
from corelm.server.engine.disk.cache import DiskCache
from corelm.server.engine.metrics import Metrics
from corelm.server.engine.pooling.pooler import Pooler
from corelm.server.engine.pooling.settings import with_pooling_overrides
from corelm.server.engine.request import EngineRequest, Event
from corelm.server.engine.schedule.token_budget import TokenBudgetTuner
from corelm.server.engine.schedulers import new_scheduler
from corelm.server.engine.scoring import ScoringSequence
from corelm.server.engine.sequence import SequenceState
from corelm.server.engine.speculation.speculator import Speculator
from corelm.server.engine.validation import RequestValidator


class Engine:
    """One thread at a time may use it. Its `validator` and `metrics` are for any thread."""

    def __init__(
        self,
        settings: EngineConfig,
        may_pin: bool = False,
        prepared: PreparedCache | None = None,
        beside: Footprint = NOTHING,
    ) -> None:
        self.prepared = prepared or PreparedCache(settings).read_ahead()
        self.settings = settings = with_pooling_overrides(settings)
        threads = plan_threads(settings.threads, Machine(), may_pin)
        self.disk = DiskCache(settings) if settings.prefix_cache_dir else None
        self.speculator = Speculator.of(settings)
        planner = self.speculator.plan_model if self.speculator else plan_model
        plan = planner(settings, self.prepared, beside)
        self.team = Team(plan.kernels, threads)  # before any weight is packed
        self.untouched_bytes = plan.sizes.scratch - beside.scratch + plan.cache.kv_bytes
        self.validator = RequestValidator(plan, settings, threads.size)
        self.pooler = Pooler.of(plan, settings, self.validator)
        if self.speculator:
            self.speculator.check(self.validator.tokenizer)
        self.runner = (self.pooler.start if self.pooler else EarlyRunner)(start_model(plan))
        self.spare_bytes = replay_prefill(self.runner.model, plan.cache.spare_bytes)
        step_tokens = settings.step_tokens(threads.size)
        self.scheduler = new_scheduler(plan, settings, step_tokens)
        self.scheduler.before_release = plan.kernels.drop_early_run
        self.budget_tuner = TokenBudgetTuner(step_tokens, depth_scale(self.runner.model, plan))
        self.metrics = Metrics(settings.model_names[0], self.scheduler)
        self.step_tokens = 0  # computed in the last step
        if self.speculator:
            self.runner = self.speculator.start(plan, self.runner, self.scheduler, self.metrics)
        if self.disk:
            self.disk.start(plan, self.runner.model, self.scheduler, threads.size)
        # They start only as they are needed, and llguidance releases the GIL.
        self._grammar_threads = ThreadPoolExecutor(threads.size, "grammar")
        self._seeds = random.Random(settings.seed)
        self._unfinished: dict[EngineRequest, dict[int, SequenceState]] = {}
        self._has_answered = False
        self.prepared.save(must_wait=lambda: not (self.is_idle or self._has_answered))

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    def add(self, request: EngineRequest) -> None:
        given = request.params.seed
        executor = BoundedExecutor(self._grammar_threads, max(1, self.team.most - 1))
        sequences = self._unfinished[request] = {}
        default = SequenceState if request.params.prompt_logprobs is None else ScoringSequence
        new_sequence = request.sequence_class or default
        for choice in range(request.choices):
            seed = self._seeds.getrandbits(64) if given is None else given
            sequences[choice] = new_sequence(request, choice, seed, self.validator, executor)
            self.scheduler.add(sequences[choice])

    def computed_tokens(self, request: EngineRequest) -> int:
        """Of its prompts, so far. Any thread may ask."""
        firsts = [*self._unfinished.get(request, {}).values()][:: request.params.n]
        return sum(sequence.computed for sequence in firsts)

    def hold(self, request: EngineRequest, is_held: bool) -> None:
        self.scheduler.hold(request, is_held)

    def abort(self, request: EngineRequest) -> None:
        for sequence in self._unfinished.pop(request, {}).values():
            self.scheduler.remove(sequence)
            self.metrics.count_finish("abort")
            if sequence.constraints:
                sequence.constraints.cancel()

    def reset(self) -> None:
        """Drops all requests and the prefix cache, which an interrupted step may have corrupted."""
        self._unfinished.clear()
        if self.disk:
            self.disk.finish()
        self.scheduler.clear()

    def step(self) -> list[Event]:
        if self.speculator:
            self.speculator.draft()
        pause_for_grammars(self.scheduler.running)
        started = time.monotonic()
        budget = self.budget_tuner.budget(any(seq.output_length for seq in self.scheduler.running))
        scheduled = self.scheduler.schedule(budget)
        self.step_tokens = sum(map(len, scheduled.values()))
        if not scheduled:
            return []
        jobs = {sequence: sequence.job(positions) for sequence, positions in scheduled.items()}
        self.runner.run(list(jobs.values()))
        events, ended = [], time.monotonic()
        seconds = ended - started + self.runner.head_start
        for sequence, job in jobs.items():
            sequence.timeline.started = sequence.timeline.started or started
            if event := sequence.advance(job):
                events.append(event)
                self.metrics.count_event(event, sequence.timeline, ended)
                if self.speculator and job.draft:
                    self.speculator.accept(sequence, len(job.draft), len(event.token_ids))
                if event.finish_reason:
                    self._finish(event.request, event.choice)
                elif sequence.must_restart:
                    sequence.is_long = True
                    self.scheduler.restart(sequence)
                elif not self.speculator:
                    sequence.plan([])
        if self.speculator:
            self.speculator.record(jobs, seconds)
        if self.disk:
            self.disk.after_step(jobs)
        self.budget_tuner.record(budget, seconds)
        return events

    def _finish(self, request: EngineRequest, choice: int) -> None:
        self.scheduler.remove(self._unfinished[request].pop(choice))
        if not self._unfinished[request]:
            del self._unfinished[request]
            self._has_answered = True
