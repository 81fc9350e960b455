"""Plans memory from a declared model: the KV cache, the recurrent states and the context."""

import math
import operator
import os
from typing import NamedTuple

import torch

from corelm.configs.engine import BLOCK_SIZE, MOST_REPLAYED_TOKENS, EngineConfig
from corelm.configs.errors import StartError
from corelm.configs.machine import MIB
from corelm.model.layers import CausalLM
from corelm.model.load.slots import STATES, SlotRule, WindowPool
from corelm.ops.formats.kv_cache import KVCache
from corelm.ops.formats.kv_int8 import Int8KVCache
from corelm.ops.layer import KVSpec, Layer, StateSpec
from corelm.ops.linear import Linear
from corelm.ops.runtime.memory import untouched

CACHE_FORMATS = {torch.int8: Int8KVCache}  # any other dtype is a plain KVCache
LEAST_BLOCKS = 64  # what a refusal asks room for: a default context of 1,024 tokens
FIXED_SCRATCH_BYTES = 320 * MIB  # logits, requests in flight and the compiler
LEAST_ACTIVATION_BYTES = 64 * MIB


class Footprint(NamedTuple):
    """In bytes."""

    weights: int
    scratch: int
    block: int  # of the KV cache, over all layers
    state: int  # of one sequence, over all layers

    def plus(self, other: "Footprint") -> "Footprint":
        return Footprint(*map(operator.add, self, other))


NOTHING = Footprint(0, 0, 0, 0)


class CachePlan(NamedTuple):
    blocks: int
    slots: int  # for recurrent states
    max_len: int
    spare_bytes: int = 0  # what weights, a full cache and scratch leave free
    kv_bytes: int = 0
    window_pool: WindowPool | None = None


NO_CACHES = CachePlan(0, 0, 0)


def new_kv_cache(spec: KVSpec, blocks: int, dtype: torch.dtype) -> KVCache:
    return CACHE_FORMATS.get(dtype, KVCache)(spec, blocks, dtype)


def allocate_cache(layer: Layer, plan: CachePlan, kv_dtype: torch.dtype) -> None:
    if isinstance(spec := layer.cache_spec, StateSpec):
        layer.cache = untouched(torch.float32, plan.slots, *spec.shape, huge_pages=True)
    elif isinstance(spec, KVSpec):
        blocks, table = (
            plan.window_pool
            if spec.window and plan.window_pool
            else (plan.blocks, KVCache.window_table)
        )
        layer.cache = new_kv_cache(spec, blocks, kv_dtype)
        layer.cache.window_table = table


def count_parameters(*layers: Layer) -> int:
    parts = (part for layer in layers for part in layer.walk())
    return sum(p.sparse_weights + sum(math.prod(own.shape) for own in p.parameters) for p in parts)


def weight_bytes(
    model: CausalLM, is_tied: bool, dtype: torch.dtype, bits: int | None, expert_bits: float = 0
) -> int:
    kept = sum(op.sparse_weights for op in model.walk()) if expert_bits else 0
    in_layers, table = count_parameters(*model.layers) - kept, count_parameters(model.lm_head)
    others = int(kept * expert_bits / 8) + (0 if is_tied else table * dtype.itemsize)
    if bits:  # The head takes 8 bits. Scales add under a bit.
        return others + (in_layers * (bits + 1) + table * 9) // 8
    return others + (in_layers + table) * dtype.itemsize


def scratch_bytes(model: CausalLM, step_tokens: int, dtype: torch.dtype) -> int:
    """Room for the largest layer's activations in a full step, or for loading that layer."""
    most = LEAST_ACTIVATION_BYTES
    for layer in model.distinct_layers():
        # A product's input is held twice: as it came, and as the kernel arranges it.
        widths = sum(2 * op.inputs + op.outputs for op in layer.walk() if isinstance(op, Linear))
        most = max(most, 4 * step_tokens * widths, count_parameters(layer) * dtype.itemsize)
    return FIXED_SCRATCH_BYTES + most + logits_bytes(model.lm_head.vocab_size)


def logits_bytes(vocab_size: int) -> int:
    """A replay keeps its own, and the sampler a copy of those that it adjusts."""
    return 2 * 4 * MOST_REPLAYED_TOKENS * vocab_size


def cache_bytes(model: CausalLM, kv_dtype: torch.dtype) -> tuple[int, int]:
    """Of one block, and of one sequence's states."""
    specs = [layer.cache_spec for layer in model.walk()]
    block = sum(new_kv_cache(s, 1, kv_dtype).nbytes for s in specs if isinstance(s, KVSpec))
    return max(1, block), sum(4 * math.prod(s.shape) for s in specs if isinstance(s, StateSpec))


def plan_cache(
    engine: EngineConfig,
    max_positions: int,
    sizes: Footprint,
    free_memory: int,
    rule: SlotRule = STATES,
) -> CachePlan:
    """By default the cache may grow to half of what the weights leave free. Unless a context was
    asked for, it is cut to what the cache holds."""
    max_len = engine.max_model_len or max_positions
    if max_len > max_positions and os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN") != "1":
        raise StartError(
            f"--max-model-len {max_len} is too long for this model: use up to {max_positions}"
        )
    context_blocks = math.ceil(max_len / BLOCK_SIZE)
    promised = context_blocks * sizes.block if engine.max_model_len else sizes.block
    room = _room(sizes, free_memory, rule.least * sizes.state)
    budget = _budget(engine, sizes, room, promised, rule.least * sizes.state)
    slots = rule.slots(sizes.state, budget, promised, engine.max_num_seqs)
    blocks = (budget - slots * sizes.state) // sizes.block
    if not engine.kv_cache_memory_bytes:
        blocks = min(blocks, engine.max_num_seqs * context_blocks)
    if blocks < context_blocks:
        fits = blocks * BLOCK_SIZE
        if engine.max_model_len:
            raise StartError(
                f"--max-model-len {max_len} needs {promised} bytes of cache, and there are "
                f"{blocks * sizes.block}: use {fits} or less, or allow more memory"
            )
        max_len = fits
    kv_bytes = blocks * sizes.block
    return CachePlan(blocks, slots, max_len, room - kv_bytes - slots * sizes.state, kv_bytes)


def _room(sizes: Footprint, free_memory: int, states: int) -> int:
    needed = sizes.weights + sizes.scratch
    for_blocks = free_memory - needed - states
    if for_blocks < 2 * sizes.block:
        shortfall = math.ceil((LEAST_BLOCKS * sizes.block - for_blocks) / MIB)
        raise StartError(
            f"the model needs {needed // MIB} MiB before any KV cache, and "
            f"{free_memory // MIB} MiB are free: allow {shortfall} MiB more, or use --quantization"
        )
    return free_memory - needed


def _budget(engine: EngineConfig, sizes: Footprint, room: int, promised: int, states: int) -> int:
    if not engine.kv_cache_memory_bytes:
        return min(room, max(states + (room - states) // 2, states + promised))
    if not states + sizes.block <= engine.kv_cache_memory_bytes <= room:
        raise StartError(
            f"--kv-cache-memory-bytes must be from {states + sizes.block} (for one block) to "
            f"{room} (what the weights leave free)"
        )
    return engine.kv_cache_memory_bytes
