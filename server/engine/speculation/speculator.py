"""Loads the drafters, and asks them in turn before each step."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import TypeVar

from corelm.configs.engine import BLOCK_SIZE, EngineConfig
from corelm.configs.errors import StartError
from corelm.configs.speculation import Speculation
from corelm.model.drafters.load import start_head
from corelm.model.drafters.runners import HeadRunner, StateRunner
from corelm.model.layers import CausalLM
from corelm.model.load.memory import NOTHING, Footprint
from corelm.model.load.plan import ModelPlan, plan_model
from corelm.model.prepared.cache import PreparedCache
from corelm.model.run.runner import Job, Runner
from corelm.model.start import start_model
from corelm.server.engine.metrics import Metrics
from corelm.server.engine.schedule.recurrent import RecurrentScheduler
from corelm.server.engine.schedule.scheduler import Scheduler
from corelm.server.engine.sequence import SequenceState
from corelm.server.engine.speculation import draft_plan, head_plan
from corelm.server.engine.speculation.costs import Arithmetic, Costs
from corelm.server.engine.speculation.draft_cache import DraftCache, OwnCache, SharedCache
from corelm.server.engine.speculation.draft_metrics import DraftMetrics
from corelm.server.engine.speculation.draft_model import ModelDrafter
from corelm.server.engine.speculation.drafter import Drafter
from corelm.server.engine.speculation.head_drafter import HeadDrafter
from corelm.server.engine.speculation.lookup import PromptLookup
from corelm.server.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

AnyRunner = TypeVar("AnyRunner", bound=Runner)
LOOKUP, HEAD = {"method": "ngram"}, {"method": "mtp"}


class Speculator:
    """It plans the served model, so as to leave room for its drafters."""

    def __init__(self, settings: EngineConfig) -> None:
        self.settings = Speculation.of(settings.speculative_config or LOOKUP)
        if not (self.settings.has_model or settings.prompt_lookup):
            raise StartError("--no-prompt-lookup forbids the method ngram: leave one flag out")
        self._is_default, self._looks_up = not settings.speculative_config, settings.prompt_lookup
        self.drafters: list[Drafter] = []
        self._arithmetic, self._drafting_seconds = Arithmetic(), 0.0
        self._costs_of = cache(partial(Costs, arithmetic=self._arithmetic))  # so many sequences
        self._plan: ModelPlan | None = None  # of a draft model
        self._head_plan: head_plan.HeadPlan | None = None
        self._head: HeadDrafter | None = None
        self.memory = NOTHING

    @classmethod
    def of(cls, settings: EngineConfig) -> "Speculator | None":
        return cls(settings) if settings.speculative_config or settings.prompt_lookup else None

    def plan_model(
        self, settings: EngineConfig, prepared: PreparedCache, beside: Footprint
    ) -> ModelPlan:
        speculation = self.settings
        with self._head_errors():
            self._head_plan = head_plan.plan_named_head(settings, speculation, prepared)
        if self._head_plan:
            self.memory = self._head_plan.memory
        elif speculation.has_model and not speculation.is_head:
            self._plan = draft_plan.plan_draft(settings, speculation, prepared)
            self.memory = draft_plan.added_memory(self._plan, speculation)
        served = plan_model(settings, prepared, beside.plus(self.memory))
        with self._head_errors():
            if self._head_plan:
                self._head_plan.require_fit(settings, served)
            elif speculation.is_head or (self._is_default and head_plan.has_own_head(served)):
                own = head_plan.plan_own_head(settings, speculation, served)
                served = head_plan.make_room(settings, served, own)
                self._head_plan, self.memory = own, own.memory
        return served

    def check(self, tokenizer: Tokenizer) -> None:
        if self._plan and self.settings.model:
            draft_plan.check_tokenizer(self.settings.model, self._plan, tokenizer)

    def start(
        self,
        served: ModelPlan,
        runner: Runner,
        scheduler: Scheduler[SequenceState],
        metrics: Metrics,
    ) -> Runner:
        """Returns the runner that the served model must use."""
        self.metrics, self._scheduler = DraftMetrics(metrics), scheduler
        if self._head_plan:
            with self._head_errors():
                self._head = self._start_head(self._head_plan, served, runner.model)
        if self._head and self._is_default:
            self.settings = Speculation.of(HEAD)
        lookup = PromptLookup(self.settings)
        self.drafters = [lookup] if self._looks_up else []
        if self._plan:
            self.drafters.append(
                self._start_model(self._plan, served, runner.model, scheduler, lookup)
            )
        if self._head:
            self.drafters.append(self._head)
        if self._head:
            return self._head.served
        return Runner(runner.model) if self._plan else runner  # drafts would drop each early run

    @contextmanager
    def _head_errors(self) -> Iterator[None]:
        """A head that nobody asked for must not keep a model from starting."""
        try:
            yield
        except StartError as error:
            if not self._is_default:
                raise StartError(f"--speculative-config: {error}") from error
            logger.warning("The multi-token head is not used: %s.", error)

    def _start_head(
        self, own: head_plan.HeadPlan, served: ModelPlan, model: CausalLM
    ) -> HeadDrafter:
        logger.info("Loading the drafting head, %d MiB.", self.memory.weights >> 20)
        size = own.relative_size(served, model)
        head = start_head(own.plan, served, model, own.rounds_table and not served.bits)
        return HeadDrafter(
            _recorded(HeadRunner(head)), StateRunner(model, keeps_all=head.has_cache), size
        )

    def _start_model(
        self,
        plan: ModelPlan,
        served: ModelPlan,
        model: CausalLM,
        scheduler: Scheduler[SequenceState],
        lookup: PromptLookup,
    ) -> ModelDrafter:
        logger.info("Loading the draft model, %d MiB.", self.memory.weights >> 20)
        slots = draft_plan.DRAFT_SLOTS if plan.sizes.state else 0
        pool = None if self.settings.model else served.cache.window_pool
        own = start_model(replace(plan, cache=served.cache._replace(slots=slots, window_pool=pool)))
        draft_cache: DraftCache = OwnCache(slots)
        if not self.settings.model:
            draft_cache = SharedCache(
                scheduler.states if isinstance(scheduler, RecurrentScheduler) else None
            )
            for ours, theirs in zip(own.walk(), model.walk(), strict=True):
                if ours.cache_spec:
                    ours.cache = theirs.cache
        size = plan.sizes.weights / (served.sizes.weights - self.memory.weights)
        hints = None if slots else lookup  # a recurrent state cannot be rolled back
        runner = _recorded(Runner(own))
        return ModelDrafter(runner, draft_cache, served.config.vocab_size, size, hints)

    def draft(self) -> None:
        """Gives a draft, maybe an empty one, to each sequence that has got new tokens."""
        groups = self._scheduler.groups
        running = [s for s in self._scheduler.running if not groups[s.owner].is_held]
        started, due = time.perf_counter(), [s for s in running if s.unplanned]
        # During a prefill, the step's tokens are better spent on that.
        is_decoding = all(sequence.uncomputed == 1 for sequence in running)
        costs = self._costs_of(len(running))
        may_draft = is_decoding and costs.plain_seconds
        limits = {s: limit for s in due if may_draft and (limit := self._limit(s)) > 0}
        drafts: dict[SequenceState, list[int]] = {}
        for drafter in self.drafters:
            if open_limits := {s: limit for s, limit in limits.items() if s not in drafts}:
                drafts |= drafter.draft(open_limits, costs)
        for sequence in due:
            sequence.plan(drafts.get(sequence, []))
        self._drafting_seconds = time.perf_counter() - started

    def accept(self, sequence: SequenceState, guesses: int, new_tokens: int) -> None:
        """All but the last of its new tokens were guesses, which the step has computed."""
        self._scheduler.keep(sequence, accepted := max(0, new_tokens - 1))
        self.metrics.count(guesses, accepted)

    def record(self, jobs: Mapping[SequenceState, Job], seconds: float) -> None:
        if self._head:
            self._head.record(jobs)
        rows = sum(len(job.chunk.token_ids) for job in jobs.values())
        is_prefill = rows != sum(len(job.allowed) for job in jobs.values())
        self._arithmetic.record(seconds, rows, is_prefill)
        if not is_prefill:
            lengths = [len(job.draft) for job in jobs.values()]
            tokens = sum(len(job.token_ids) for job in jobs.values())
            self._costs_of(len(jobs)).record(seconds, self._drafting_seconds, lengths, tokens)

    def _limit(self, sequence: SequenceState) -> int:
        """A draft may not pass the reply's limit, its blocks, or LongRoPE's short length."""
        end = min(sequence.final_length - 1, len(sequence.blocks) * BLOCK_SIZE)
        end = end if sequence.is_long else min(end, sequence.short_length)
        return min(self.settings.num_speculative_tokens, end - len(sequence.tokens))


def _recorded(runner: AnyRunner) -> AnyRunner:
    if runner.replayer:
        runner.replayer.record(0)  # else the first guess would seem slow
    return runner
