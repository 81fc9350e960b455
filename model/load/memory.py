"""How large the KV cache, the pool of recurrent states and the context can be."""

import logging
import math
import os
from collections.abc import Iterable
from typing import NamedTuple

import torch

from corelm.configs.engine import BLOCK_SIZE, EngineConfig
from corelm.configs.errors import StartError
from corelm.configs.machine import MIB
from corelm.configs.model import ModelConfig
from corelm.model.load.builder import Mixer

logger = logging.getLogger(__name__)

LEAST_BLOCKS = 64  # what a refusal asks room for: a default context of 1,024 tokens
SCRATCH_BYTES = 384 * MIB  # activations, logits, requests in flight and the compiler
LEAST_SLOTS = 2  # a sequence's state, and a snapshot for it to start from
SLOTS_PER_SEQUENCE = 5  # at most: its own, and snapshots of two prompts and their replies


class Footprint(NamedTuple):
    """In bytes."""

    weights: int
    block: int  # of the KV cache
    state: int


class CachePlan(NamedTuple):
    blocks: int
    slots: int
    max_len: int
    spare_bytes: int


def cache_dtype(engine: EngineConfig, dtype: torch.dtype) -> torch.dtype:
    return dtype if engine.kv_cache_dtype == "auto" else getattr(torch, engine.kv_cache_dtype)


def footprint(
    engine: EngineConfig,
    model: ModelConfig,
    mixers: Iterable[type[Mixer]],
    layer_parameters: int,
    dtype: torch.dtype,
) -> Footprint:
    table = model.vocab_size * model.hidden_size
    weights = (layer_parameters + table) * dtype.itemsize
    if engine.weight_bits:  # The head takes 8 bits. Scales add under a bit.
        weights = (layer_parameters * (engine.weight_bits + 1) + table * 9) // 8
    embedding = 0 if model.tied_head else table * dtype.itemsize
    layers = [mixer.memory(model, cache_dtype(engine, dtype)) for mixer in mixers]
    block, state = map(sum, zip(*layers, strict=True))
    return Footprint(weights + embedding, max(1, block), state)


def plan_cache(
    engine: EngineConfig, max_positions: int, sizes: Footprint, free_memory: int
) -> CachePlan:
    """By default the cache may grow to half of what the weights leave free. States get up to half
    of the cache."""
    max_len = engine.max_model_len or max_positions
    if max_len > max_positions and os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN") != "1":
        raise StartError(
            f"--max-model-len {max_len} is too long for this model: use up to {max_positions}"
        )
    context_blocks = math.ceil(max_len / BLOCK_SIZE)
    promised = context_blocks * sizes.block if engine.max_model_len else sizes.block
    room = _room(sizes, free_memory)
    budget = _budget(engine, sizes, room, promised)
    slots = 0
    if sizes.state:
        slots = min(budget // 2, budget - promised) // sizes.state
        slots = max(LEAST_SLOTS, min(slots, SLOTS_PER_SEQUENCE * engine.max_num_seqs))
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
        logger.warning("The context is cut from %d to %d tokens to fit in memory.", max_len, fits)
        max_len = fits
    return CachePlan(blocks, slots, max_len, room - blocks * sizes.block - slots * sizes.state)


def _room(sizes: Footprint, free_memory: int) -> int:
    needed = sizes.weights + SCRATCH_BYTES
    for_blocks = free_memory - needed - LEAST_SLOTS * sizes.state
    if for_blocks < 2 * sizes.block:
        shortfall = math.ceil((LEAST_BLOCKS * sizes.block - for_blocks) / MIB)
        raise StartError(
            f"the model needs {needed // MIB} MiB before any KV cache, and "
            f"{free_memory // MIB} MiB are free: allow {shortfall} MiB more, or use --quantization"
        )
    return free_memory - needed


def _budget(engine: EngineConfig, sizes: Footprint, room: int, promised: int) -> int:
    states = LEAST_SLOTS * sizes.state
    if not engine.kv_cache_memory_bytes:
        return min(room, max(states + (room - states) // 2, states + promised))
    if not states + sizes.block <= engine.kv_cache_memory_bytes <= room:
        raise StartError(
            f"--kv-cache-memory-bytes must be from {states + sizes.block} (for one block) to "
            f"{room} (what the weights leave free)"
        )
    return engine.kv_cache_memory_bytes
