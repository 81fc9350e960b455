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
from corelm.configs.errors import StartError
from corelm.configs.machine import MIB, Machine
from corelm.configs.model import ModelConfig
from corelm.configs.ops import OpConfig, Rescoring
from corelm.configs.quantization import CHECKPOINT_METHODS, QUANTIZATIONS
from corelm.model.layers import CausalLM
from corelm.model.load import memory, windows
from corelm.model.prepared.cache import NO_CACHE, PreparedCache
from corelm.model.sources import find_source
from corelm.model.sources.base import Matrix, Shapes, Source
from corelm.ops.custom_op import CustomOp
from corelm.ops.formats.plain import PlainWeight
from corelm.ops.formats.weight import Weight
from corelm.ops.layer import KVSpec, Layer
from corelm.ops.runtime.isa import choose_level
from corelm.ops.runtime.kernels import load_kernels

logger = logging.getLogger(__name__)

FINE_RESCORING = Rescoring(128, 2560, 14.0)  # above 4 bits, the default would show in the KL
DRAFT_RESCORING = Rescoring(64, 128, 8.0)  # a guess needs only the likely tokens


@dataclass(frozen=True, kw_only=True)
class ModelPlan:
    """All that the loader needs. No layer ever sees it."""

    source: Source
    prepared: PreparedCache
    family: type[CausalLM]
    config: ModelConfig
    ops: OpConfig
    dtype: torch.dtype  # of weights, before any quantization
    quantization: str | None  # to round the weights to, while loading
    kv_dtype: torch.dtype
    cache: memory.CachePlan
    sizes: memory.Footprint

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
        paths["outside"] = "language_model." if self.prefix == "language_model.model." else ""
        return {p.name.format(**paths): p.shape for p in layer.parameters if p.key == key}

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
    family, config = prepared.remember("config", _read_config, source.config, settings.hf_overrides)
    for warning in config.warnings:
        logger.warning("%s", warning)
    quantization = _asked_rounding(settings.quantization, source)
    bits = QUANTIZATIONS[quantization].bits if quantization else source.bits
    rescoring = DRAFT_RESCORING if is_draft else Rescoring() if bits == 4 else FINE_RESCORING
    ops = _op_config(settings, rescoring)
    plan_memory = partial(
        _plan_memory, family(config, ops), config, settings, source, bits, prepared, beside
    )
    # Only the weights tell their dtype, so until they are here we assume the smaller one.
    is_auto = DTYPES[settings.dtype] == "auto"
    dtype = torch.bfloat16 if is_auto else getattr(torch, DTYPES[settings.dtype])
    plan_memory(dtype)

    source.open(family.skipped_tensors)
    if is_auto:  # which may have to read weights
        dtype = prepared.remember("dtype", lambda *_: source.exact_dtype(), source.stamps)
    if settings.dtype in HALF:
        logger.info("There are no float16 kernels, so --dtype %s works as auto.", settings.dtype)
    if is_auto and dtype == torch.float32 and not quantization:
        logger.info("float32 keeps these weights exact. --dtype bfloat16 is faster and smaller.")
    cache, sizes = plan_memory(dtype)
    plan = ModelPlan(
        source=source,
        prepared=prepared,
        family=family,
        config=config,
        ops=ops,
        dtype=dtype,
        quantization=quantization,
        kv_dtype=_kv_dtype(settings, dtype),
        cache=cache,
        sizes=sizes,
    )
    if not is_draft:
        _log(plan, settings)
    return plan


def depth_scale(model: CausalLM, plan: ModelPlan) -> float:
    """The position at which a token's attention takes as much arithmetic as its linear layers."""
    config, specs = plan.config, (op.cache_spec for op in model.walk())
    layers = sum(isinstance(s, KVSpec) and not (s.window and plan.cache.window_pool) for s in specs)
    used = memory.count_parameters(*model.layers) - sum(op.idle_weights for op in model.walk())
    return used / max(1, 2 * layers * config.num_heads * config.head_size)


def _asked_rounding(asked: str | None, source: Source) -> str | None:
    """--quantization may also just name what the checkpoint holds."""
    held = source.quantization
    if not asked or asked == source.kind or held in CHECKPOINT_METHODS.get(asked, (asked,)):
        return None
    if held:
        raise StartError(f"this checkpoint is in {held} already: leave --quantization out")
    if asked not in QUANTIZATIONS:
        raise StartError(
            f"--quantization {asked} is for checkpoints in that format, and this one is not "
            f"quantized: leave it out, or use one of {', '.join(QUANTIZATIONS)}"
        )
    return asked


def _read_config(*settings: Any) -> tuple[type[CausalLM], ModelConfig]:
    from corelm.model.load.config import read_model_config  # transformers is slow to import

    return read_model_config(*settings)


def _op_config(settings: EngineConfig, rescoring: Rescoring) -> OpConfig:
    entries = tuple(settings.compilation_config.get("custom_ops", ()))
    ops = OpConfig(choose_level(settings.isa), settings.is_compiled, entries, rescoring)
    for entry in entries:
        if entry[0] in "+-" and entry[1:] not in CustomOp.registry:
            known = ", ".join(sorted(CustomOp.registry))
            logger.warning("custom_ops: there is no op %s. The ops: %s.", entry[1:], known)
    return ops


def _kv_dtype(settings: EngineConfig, dtype: torch.dtype) -> torch.dtype:
    return dtype if settings.kv_cache_dtype == "auto" else getattr(torch, settings.kv_cache_dtype)


def _plan_memory(
    model: CausalLM,
    config: ModelConfig,
    settings: EngineConfig,
    source: Source,
    bits: int | None,
    prepared: PreparedCache,
    beside: memory.Footprint,
    dtype: torch.dtype,
) -> tuple[memory.CachePlan, memory.Footprint]:
    machine, kv_dtype = Machine(), _kv_dtype(settings, dtype)
    step_tokens = settings.step_tokens(settings.threads or machine.threads())
    sizes = memory.Footprint(
        source.weight_bytes(dtype) or memory.weight_bytes(model, config.tied_head, dtype, bits),
        memory.scratch_bytes(model, step_tokens, dtype),
        *memory.cache_bytes(model, kv_dtype),
    ).plus(beside)
    plan_cache: Callable[..., memory.CachePlan] = memory.plan_cache
    if config.window:
        plan_cache = partial(windows.plan_cache, model, config, kv_dtype, step_tokens)
    free = prepared.bytes_read_ahead() + machine.free_memory()
    return plan_cache(settings, config.rope.max_positions, sizes, free), sizes


def _log(plan: ModelPlan, settings: EngineConfig) -> None:
    cache, most = plan.cache, plan.config.rope.max_positions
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
