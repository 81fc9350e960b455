"""Settles a model's family, ops, formats and memory before it is loaded.

What cannot work is refused from config.json alone, before any weights are downloaded.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from corelm.configs.engine import BLOCK_SIZE, DTYPES, HALF, EngineConfig
from corelm.configs.errors import EncoderError
from corelm.configs.machine import MIB, Machine
from corelm.configs.model import ModelConfig
from corelm.configs.ops import OpConfig
from corelm.configs.quantization import QUANTIZATIONS, asked_rounding
from corelm.configs.rescoring import rescoring_for
from corelm.model.layers import CausalLM
from corelm.model.load import memory, windows
from corelm.model.load.op_names import warn_of_unknown_ops
from corelm.model.prepared.cache import NO_CACHE, PreparedCache
from corelm.model.sources import find_source
from corelm.model.sources.base import Matrix, Shapes, Source
from corelm.ops.formats.plain import PlainWeight
from corelm.ops.formats.weight import Weight
from corelm.ops.layer import KVSpec, Layer
from corelm.ops.runtime.isa import choose_level
from corelm.ops.runtime.kernels import load_kernels

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelPlan:
    """All that the loader needs. No layer ever sees it."""

    source: Source
    prepared: PreparedCache
    family: type[CausalLM]
    config: ModelConfig
    ops: OpConfig
    quantization: str | None  # to round the weights to, while loading
    bits: int | None  # for each weight, if they are or will be quantized
    dtype: torch.dtype = torch.bfloat16  # of weights, before any quantization
    kv_dtype: torch.dtype = torch.bfloat16
    cache: memory.CachePlan = memory.NO_CACHES
    sizes: memory.Footprint = memory.NOTHING

    @cached_property
    def prefix(self) -> str:
        """Of its tensors' names. A model that was saved without its head has none."""
        known, names = [f"{prefix}." for prefix in self.family.tensor_prefixes], self.source.types
        found = (p for p in (*known, "") if any(name.startswith(f"{p}layers.") for name in names))
        return next(found, known[-1])

    @property
    def has_head(self) -> bool:
        return bool(self.prefix)

    @property
    def kernels(self) -> Any:
        return load_kernels(self.ops.isa, False)

    def declare(self) -> CausalLM:
        """A new model, with shapes and no data."""
        config = replace(self.config, rope=self.config.rope.up_to(self.cache.max_len))
        model = self.family(config, self.ops)
        model.norm.choose_form(self.ops.uncompiled())
        model.assign_paths()
        return model

    def shapes_of(self, layer: Layer, key: str = "weight") -> Shapes:
        """The source's tensors that make up one of the layer's."""
        paths = {"self": self.prefix + layer.path, "parent": self.parent_of(layer)}
        own = (parameter for parameter in layer.parameters if parameter.key == key)
        paths["outside"] = "language_model." if self.prefix == "language_model.model." else ""
        return {p.name.format(**paths).lstrip("."): p.shape for p in own}

    def parent_of(self, layer: Layer) -> str:
        return (self.prefix + layer.path).rpartition(".")[0]

    def as_weight(self, matrix: Matrix) -> Weight:
        if isinstance(matrix, Weight):
            return matrix
        input_dtype = self.dtype if self.ops.multiplies_in_bfloat16 else torch.float32
        return PlainWeight(matrix.to(self.dtype), input_dtype)


def plan_model(
    settings: EngineConfig,
    prepared: PreparedCache = NO_CACHE,
    beside: memory.Footprint = memory.NOTHING,
    is_draft: bool = False,
) -> ModelPlan:
    """`beside` is the memory of a draft model."""
    source = find_source(settings, prepared.remember)
    if source.is_encoder:
        raise EncoderError(settings.model)
    family, config = prepared.remember("config", _read_config, source.config, settings.hf_overrides)
    for warning in config.warnings:
        logger.warning("%s", warning)
    quantization = asked_rounding(settings.quantization, source.quantization, source.kind)
    bits = QUANTIZATIONS[quantization].bits if quantization else source.bits
    ops = replace(op_config(settings), rescoring=rescoring_for(bits, is_draft))
    plan = ModelPlan(source, prepared, family, config, ops, quantization, bits)
    # Only the weights tell their dtype, so until they are here we assume the smaller one.
    if DTYPES[settings.dtype] != "auto":
        plan = replace(plan, dtype=getattr(torch, DTYPES[settings.dtype]))
    _with_memory(plan, settings, beside)

    source.open(plan.declare().skipped_tensors)
    if DTYPES[settings.dtype] == "auto":  # which may have to read weights
        dtype = prepared.remember("dtype", lambda *_: source.exact_dtype(), source.stamps)
        plan = replace(plan, dtype=dtype)
    plan = _with_memory(plan, settings, beside)
    if not is_draft:
        _log(plan, settings)
    return plan


def depth_scale(model: CausalLM, plan: ModelPlan) -> float:
    """The position at which a token's attention takes as much arithmetic as its linear layers."""
    config, specs = plan.config, (op.cache_spec for op in model.walk())
    layers = sum(isinstance(s, KVSpec) and not (s.window and plan.cache.window_pool) for s in specs)
    used = memory.count_parameters(*model.layers) - sum(op.idle_weights for op in model.walk())
    return used / max(1, 2 * layers * config.num_heads * config.head_size)


def _read_config(*settings: Any) -> tuple[type[CausalLM], ModelConfig]:
    from corelm.model.load.config import read_model_config  # transformers is slow to import

    return read_model_config(*settings)


def op_config(settings: EngineConfig) -> OpConfig:
    entries = tuple(settings.compilation_config.get("custom_ops", ()))
    warn_of_unknown_ops(entries)
    return OpConfig(choose_level(settings.isa), settings.is_compiled, entries)


def _with_memory(plan: ModelPlan, settings: EngineConfig, beside: memory.Footprint) -> ModelPlan:
    machine, model, config, dtype = Machine(), plan.declare(), plan.config, plan.dtype
    is_alike = settings.kv_cache_dtype == "auto"
    kv_dtype = dtype if is_alike else getattr(torch, settings.kv_cache_dtype)
    step_tokens = settings.step_tokens(settings.threads or machine.threads())
    estimate = memory.weight_bytes(
        model, config.tied_head, dtype, plan.bits, plan.source.expert_bits
    )
    sizes = memory.Footprint(
        plan.source.weight_bytes(dtype) or estimate,
        memory.scratch_bytes(model, step_tokens, dtype),
        *memory.cache_bytes(model, kv_dtype),
    ).plus(beside)
    plan_cache: Callable[..., memory.CachePlan] = memory.plan_cache
    if config.window:
        plan_cache = partial(windows.plan_cache, model, config, kv_dtype, step_tokens)
    free = plan.prepared.bytes_read_ahead() + machine.free_memory()
    cache = plan_cache(settings, config.rope.max_positions, sizes, free)
    return replace(plan, kv_dtype=kv_dtype, cache=cache, sizes=sizes)


def _log(plan: ModelPlan, settings: EngineConfig) -> None:
    cache, most = plan.cache, plan.config.rope.max_positions
    if settings.dtype in HALF:
        logger.info("There are no float16 kernels, so --dtype %s works as auto.", settings.dtype)
    if DTYPES[settings.dtype] == "auto" and plan.dtype == torch.float32 and not plan.quantization:
        logger.info("float32 keeps these weights exact. --dtype bfloat16 is faster and smaller.")
    if cache.max_len < (settings.max_model_len or most):
        logger.warning(
            "The context is cut from %d to %d tokens to fit in memory.", most, cache.max_len
        )
    logger.info(
        "%s in %s. Context: %d tokens. KV cache: %d tokens in %s, up to %d MiB as it is used.",
        plan.config.source.model_type,
        plan.quantization or plan.source.quantization or str(plan.dtype).removeprefix("torch."),
        cache.max_len,
        min(cache.blocks, cache.window_pool.size if cache.window_pool else cache.blocks)
        * BLOCK_SIZE,
        str(plan.kv_dtype).removeprefix("torch."),
        cache.kv_bytes // MIB,
    )
    if cache.slots:
        states = cache.slots * plan.sizes.state // MIB
        logger.info("Recurrent states: %d, up to %d MiB as they are used.", cache.slots, states)
