"""Settles a model's family, ops, formats and memory before it is loaded.

What cannot work is refused from config.json alone, before any weights are downloaded.
"""

import logging
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch

from corelm.configs.engine import BLOCK_SIZE, DTYPES, EngineConfig
from corelm.configs.errors import StartError
from corelm.configs.machine import MIB, Machine
from corelm.configs.model import ModelConfig
from corelm.configs.ops import OpConfig
from corelm.model.layers import CausalLM
from corelm.model.load import memory, stored, windows
from corelm.model.load.checkpoint import Checkpoint
from corelm.model.load.config import read_model_config
from corelm.model.load.hub import find_config, find_model, read_json
from corelm.ops.custom_op import CustomOp
from corelm.ops.formats.plain import PlainWeight
from corelm.ops.layer import KVSpec
from corelm.ops.runtime.isa import choose_level

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ModelPlan:
    """All that the loader needs. No layer ever sees it."""

    folder: Path
    checkpoint: Checkpoint
    family: type[CausalLM]
    config: ModelConfig
    ops: OpConfig
    dtype: torch.dtype  # of weights, before any quantization
    weight_bits: int | None
    is_prequantized: bool  # by `corelm quantize`
    kv_dtype: torch.dtype
    cache: memory.CachePlan
    sizes: memory.Footprint

    @cached_property
    def prefix(self) -> str:
        """Of its tensors' names. A model that was saved without its head has none."""
        known = [f"{prefix}." for prefix in self.family.tensor_prefixes]
        return next(
            (p for p in (*known, "") if self.checkpoint.has_prefix(f"{p}layers.")), known[-1]
        )

    @property
    def has_head(self) -> bool:
        return bool(self.prefix)

    def plain(self, matrix: torch.Tensor) -> PlainWeight:
        input_dtype = self.dtype if self.ops.multiplies_in_bfloat16 else torch.float32
        return PlainWeight(matrix.to(self.dtype), input_dtype)

    def declare(self) -> CausalLM:
        """A new model, with shapes and no data."""
        config = replace(self.config, rope=self.config.rope.up_to(self.cache.max_len))
        model = self.family(config, self.ops)
        model.norm.choose_form(self.ops.uncompiled())
        model.assign_paths()
        return model


def plan_model(
    settings: EngineConfig, beside: memory.Footprint = memory.NOTHING, is_draft: bool = False
) -> ModelPlan:
    """`beside` is the memory of a draft model."""
    source = settings.model, settings.revision, settings.download_dir
    raw = read_json(find_config(*source))
    family, config = read_model_config(raw, settings.hf_overrides)
    if is_prequantized := stored.is_ours(raw):
        settings = stored.with_stored_quantization(settings, raw["quantization_config"])
    ops = _op_config(settings)
    model = family(config, ops)
    # Only the weights tell their dtype, so until they are here we assume the smaller one.
    is_auto = DTYPES[settings.dtype] == "auto"
    dtype = torch.bfloat16 if is_auto else getattr(torch, DTYPES[settings.dtype])
    _plan_memory(model, config, settings, dtype, beside)

    folder = find_model(*source)
    checkpoint = stored.open_checkpoint(folder, family.skipped_tensors, raw)
    dtype = checkpoint.exact_dtype() if is_auto else dtype
    if is_auto and dtype == torch.float32 and not settings.weight_bits:
        logger.info("float32 keeps these weights exact. --dtype bfloat16 is faster and smaller.")
    cache, sizes = _plan_memory(model, config, settings, dtype, beside)
    plan = ModelPlan(
        folder=folder,
        checkpoint=checkpoint,
        family=family,
        config=config,
        ops=ops,
        dtype=dtype,
        weight_bits=settings.weight_bits,
        is_prequantized=is_prequantized,
        kv_dtype=_kv_dtype(settings, dtype),
        cache=cache,
        sizes=sizes,
    )
    if not is_draft:
        _log(plan, settings, sizes)
    return plan


def depth_scale(model: CausalLM, plan: ModelPlan) -> float:
    """The position at which a token's attention takes as much arithmetic as its linear layers."""
    config, specs = plan.config, (op.cache_spec for op in model.walk())
    layers = sum(isinstance(s, KVSpec) and not (s.window and plan.cache.pages) for s in specs)
    used = memory.count_parameters(*model.layers) - sum(op.idle_weights for op in model.walk())
    return used / max(1, 2 * layers * config.num_heads * config.head_size)


def _op_config(settings: EngineConfig) -> OpConfig:
    entries = tuple(settings.compilation_config.get("custom_ops", ()))
    ops = OpConfig(choose_level(settings.isa), settings.is_compiled, entries)
    for entry in entries:
        if entry[0] in "+-" and entry[1:] not in CustomOp.registry:
            known = ", ".join(sorted(CustomOp.registry))
            logger.warning("custom_ops: there is no op %s. The ops: %s.", entry[1:], known)
    if ops.compiled and not shutil.which(os.environ.get("CXX", "g++")):
        raise StartError("torch.compile needs a C++ compiler: install g++ or use --enforce-eager")
    return ops


def _kv_dtype(settings: EngineConfig, dtype: torch.dtype) -> torch.dtype:
    return dtype if settings.kv_cache_dtype == "auto" else getattr(torch, settings.kv_cache_dtype)


def _plan_memory(
    model: CausalLM,
    config: ModelConfig,
    settings: EngineConfig,
    dtype: torch.dtype,
    beside: memory.Footprint,
) -> tuple[memory.CachePlan, memory.Footprint]:
    machine, kv_dtype = Machine(), _kv_dtype(settings, dtype)
    step_tokens = settings.step_tokens(settings.threads or machine.threads())
    sizes = memory.Footprint(
        memory.weight_bytes(model, config.tied_head, dtype, settings.weight_bits),
        memory.scratch_bytes(model, step_tokens, dtype),
        *memory.cache_bytes(model, kv_dtype),
    ).plus(beside)
    plan_cache: Callable[..., memory.CachePlan] = memory.plan_cache
    if config.window:
        plan_cache = partial(windows.plan_cache, model, config, kv_dtype, step_tokens)
    return plan_cache(settings, config.rope.max_positions, sizes, machine.free_memory()), sizes


def _log(plan: ModelPlan, settings: EngineConfig, sizes: memory.Footprint) -> None:
    cache, most = plan.cache, plan.config.rope.max_positions
    if cache.max_len < (settings.max_model_len or most):
        logger.warning(
            "The context is cut from %d to %d tokens to fit in memory.", most, cache.max_len
        )
    logger.info(
        "%s in %s. Context: %d tokens. KV cache: %d tokens in %s, up to %d MiB as it is used.",
        plan.config.source.model_type,
        settings.quantization or str(plan.dtype).removeprefix("torch."),
        cache.max_len,
        min(cache.blocks, cache.pages.size if cache.pages else cache.blocks) * BLOCK_SIZE,
        str(plan.kv_dtype).removeprefix("torch."),
        cache.kv_bytes // MIB,
    )
    if cache.slots:
        states = cache.slots * sizes.state // MIB
        logger.info("Recurrent states: %d, up to %d MiB as they are used.", cache.slots, states)
