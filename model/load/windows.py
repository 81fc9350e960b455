"""Plans the KV cache of a model in which some layers, or all, have a sliding window.

Those layers keep their keys and values in a pool of their own. A window block stands in for a block
while any window covers it. So a sequence needs only a few of them, however many blocks it has.
"""

import math

import torch

from corelm.configs.engine import BLOCK_SIZE, EngineConfig
from corelm.configs.errors import StartError, not_implemented
from corelm.configs.model import ModelConfig
from corelm.configs.speculation import MOST as MOST_DRAFT
from corelm.model.layers import CausalLM
from corelm.model.load import memory
from corelm.model.load.slots import SlotRule, WindowPool
from corelm.ops.layer import KVSpec

LEAST_BLOCK_BYTES = 1024  # the scheduler's own record of a block takes about this much
AHEAD = 1 + MOST_DRAFT  # tokens past the computed ones that a drafter may write


def window_blocks_per_sequence(window: int) -> int:
    """Its window and what lies ahead of it, wherever they start, and the end of a chunk."""
    return math.ceil((window + AHEAD) / BLOCK_SIZE) + 2


def window_blocks_per_step(step_tokens: int) -> int:
    """For the chunks of one step, which end later than their windows start."""
    return math.ceil(step_tokens / BLOCK_SIZE)


def plan_cache(
    model: CausalLM,
    config: ModelConfig,
    kv_dtype: torch.dtype,
    step_tokens: int,
    engine: EngineConfig,
    max_positions: int,
    sizes: memory.Footprint,
    free_memory: int,
) -> memory.CachePlan:
    """Window blocks are planned as recurrent states are. If they save nothing, or the model has
    such states too, there are none."""
    specs = [s for op in model.walk() if isinstance(s := op.cache_spec, KVSpec) and s.window]
    sliding = sum(bool(getattr(op, "window", 0)) for op in model.walk())
    if sliding < config.layer_types.count("sliding_attention"):  # the family overlooks it
        raise not_implemented(f"sliding_window {config.window}")
    each = window_blocks_per_sequence(config.window)
    least = each + window_blocks_per_step(step_tokens)
    window_bytes = sum(memory.new_kv_cache(spec, 1, kv_dtype).nbytes for spec in specs)
    if (engine.max_model_len or max_positions) > least * BLOCK_SIZE and not sizes.state:
        rule = SlotRule(least, each + least, 0.5 if window_bytes < sizes.block else 0.99)
        apart = sizes._replace(
            block=max(LEAST_BLOCK_BYTES, sizes.block - window_bytes), state=window_bytes
        )
        try:
            plan = memory.plan_cache(engine, max_positions, apart, free_memory, rule)
            pool = WindowPool(plan.slots, torch.zeros(plan.blocks, dtype=torch.int32))
            return plan._replace(
                slots=0, window_pool=pool, kv_bytes=plan.kv_bytes + plan.slots * window_bytes
            )
        except StartError:
            if engine.max_model_len:  # else a context shorter than the window may fit
                raise
    return memory.plan_cache(engine, max_positions, sizes, free_memory)
