"""Which scheduler a model needs, by the caches that it has."""

from corelm.configs.engine import EngineConfig
from corelm.model.load.plan import ModelPlan
from corelm.server.engine.schedule.blocks import BlockPool
from corelm.server.engine.schedule.recurrent import RecurrentScheduler
from corelm.server.engine.schedule.scheduler import Scheduler
from corelm.server.engine.schedule.states import StatePool
from corelm.server.engine.schedule.windows import WindowedScheduler
from corelm.server.engine.sequence import SequenceState


def new_scheduler(
    plan: ModelPlan, settings: EngineConfig, step_tokens: int
) -> Scheduler[SequenceState]:
    running = min(settings.max_num_seqs, step_tokens - min(64, step_tokens // 3))  # and prefill
    common = BlockPool(plan.cache.blocks), running, settings.enable_prefix_caching
    if plan.cache.slots:
        return RecurrentScheduler(StatePool(plan.cache.slots), *common)
    if pool := plan.cache.window_pool:
        return WindowedScheduler(pool, plan.config.window, step_tokens, *common)
    return Scheduler(*common)
