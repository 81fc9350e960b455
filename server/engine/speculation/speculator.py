"""Loads the drafters, and asks them in turn before each step."""

import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial

from corelm.configs.engine import BLOCK_SIZE, EngineConfig
from corelm.configs.errors import StartError
from corelm.configs.speculation import Speculation
from corelm.model.layers import CausalLM
from corelm.model.load.memory import NOTHING
from corelm.model.load.plan import ModelPlan
from corelm.model.prepared.cache import PreparedCache
from corelm.model.run.runner import Job, Runner
from corelm.model.start import start_model
from corelm.server.engine.metrics import Metrics
from corelm.server.engine.schedule.recurrent import RecurrentScheduler
from corelm.server.engine.schedule.scheduler import Scheduler
from corelm.server.engine.sequence import SequenceState
from corelm.server.engine.speculation import draft_plan
from corelm.server.engine.speculation.costs import Arithmetic, Costs
from corelm.server.engine.speculation.draft_cache import DraftCache, OwnCache, SharedCache
from corelm.server.engine.speculation.draft_metrics import DraftMetrics
from corelm.server.engine.speculation.draft_model import ModelDrafter
from corelm.server.engine.speculation.drafter import Drafter
from corelm.server.engine.speculation.lookup import PromptLookup
from corelm.server.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

LOOKUP = {"method": "ngram"}


class Speculator:
    """It is made before the served model is planned, which must leave room for its `memory`."""

    def __init__(self, settings: EngineConfig, prepared: PreparedCache) -> None:
        self.settings = speculation = Speculation.of(settings.speculative_config or LOOKUP)
        if not (speculation.has_model or settings.prompt_lookup):
            raise StartError("--no-prompt-lookup forbids the method ngram: leave one flag out")
        self._lookup = PromptLookup(speculation)
        self.drafters: list[Drafter] = [self._lookup] if settings.prompt_lookup else []
        self._arithmetic, self._drafting_seconds = Arithmetic(), 0.0
        self._costs_of = cache(partial(Costs, arithmetic=self._arithmetic))  # so many sequences
        self._plan = (
            draft_plan.plan_draft(settings, speculation, prepared)
            if speculation.has_model
            else None
        )
        self.memory = draft_plan.added_memory(self._plan, speculation) if self._plan else NOTHING

    @classmethod
    def of(cls, settings: EngineConfig, prepared: PreparedCache) -> "Speculator | None":
        is_wanted = settings.speculative_config or settings.prompt_lookup
        return cls(settings, prepared) if is_wanted else None

    def check(self, tokenizer: Tokenizer) -> None:
        if self._plan and self.settings.model:
            draft_plan.check_tokenizer(self.settings.model, self._plan, tokenizer)

    def start(
        self,
        served: ModelPlan,
        model: CausalLM,
        scheduler: Scheduler[SequenceState],
        metrics: Metrics,
    ) -> None:
        self.metrics = DraftMetrics(metrics)
        if not (plan := self._plan):
            return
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
        runner = Runner(own)
        if runner.replayer:
            runner.replayer.record(0)  # else the first guess would seem slow
        size = plan.sizes.weights / (served.sizes.weights - self.memory.weights)
        hints = None if slots else self._lookup  # a recurrent state cannot be rolled back
        self.drafters.append(
            ModelDrafter(runner, draft_cache, served.config.vocab_size, size, hints)
        )

    def draft(self, running: list[SequenceState]) -> None:
        """Gives a draft, maybe an empty one, to each sequence that has got new tokens."""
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

    def record(self, jobs: Mapping[SequenceState, Job], seconds: float) -> None:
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
