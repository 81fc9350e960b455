"""Plans a head that guesses from the served model's states: where it is, and its memory."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch

from corelm.configs.engine import BLOCK_SIZE, DTYPES, EngineConfig
from corelm.configs.errors import StartError
from corelm.configs.machine import MIB, Machine
from corelm.configs.model import ModelConfig
from corelm.configs.quantization import QUANTIZATIONS, asked_rounding
from corelm.configs.rescoring import rescoring_for
from corelm.configs.speculation import MOST, Speculation
from corelm.model.drafters.assistant_config import ASSISTANTS, read_assistant_config
from corelm.model.drafters.base import DraftHead
from corelm.model.drafters.gemma4 import Gemma4Assistant
from corelm.model.drafters.qwen3_5 import MLPS, Qwen3_5Head
from corelm.model.layers import CausalLM
from corelm.model.load import memory
from corelm.model.load.plan import ModelPlan, op_config
from corelm.model.prepared.cache import PreparedCache
from corelm.model.sources import find_source, source_of
from corelm.model.sources.adapter import AdapterSource
from corelm.model.sources.base import Source
from corelm.model.sources.safetensors import SafetensorsSource
from corelm.ops.layer import Layer
from corelm.server.engine.pooling.settings import read_pooling

logger = logging.getLogger(__name__)

NO_HEAD = (
    "has no multi-token head (mtp.*): as `model`, name a Qwen3.5 checkpoint in safetensors that "
    "has one, or a Gemma 4 assistant"
)
TABLE_BITS, SCANNED_BITS = 9, 4  # of a quantized vocabulary head: held, and read for a guess


@dataclass(frozen=True)
class HeadPlan:
    plan: ModelPlan
    head: DraftHead  # only declared
    rounds_table: bool  # whether a quantized copy of an unquantized vocabulary head is wanted
    memory: memory.Footprint

    def require_fit(self, settings: EngineConfig, served: ModelPlan) -> None:
        if read_pooling(served, settings.pooler_config):
            raise StartError("a model that embeds or reranks takes no head: choose another drafter")
        self.head.require_fit(served.declare())

    def relative_size(self, served: ModelPlan, model: CausalLM) -> float:
        """Roughly, the bytes that a guess reads over those of the served model's step."""
        own, bits = _active(self.head) * _bits(self.plan), _bits(served)
        if not self.head.has_vocabulary:
            is_scanned = self.rounds_table or served.bits
            own += _active(model.lm_head) * (SCANNED_BITS if is_scanned else bits)
        return own / (_active(*model.layers, model.lm_head) * bits)


def has_own_head(served: ModelPlan) -> bool:
    return served.config.source.model_type in MLPS and _has_head(_without_adapter(served.source))


def plan_own_head(settings: EngineConfig, speculation: Speculation, served: ModelPlan) -> HeadPlan:
    if not has_own_head(served):
        raise StartError(f"{settings.model} {NO_HEAD}")
    source = source_of(_without_adapter(served.source).files)
    head = _plan(settings, speculation, served.prepared, source, Qwen3_5Head, served.config)
    head.require_fit(settings, served)
    return head


def plan_named_head(
    settings: EngineConfig, speculation: Speculation, prepared: PreparedCache
) -> HeadPlan | None:
    """None if no head is named. As in vLLM, an assistant is one whatever the method."""
    if not speculation.model:
        return None
    own = replace(settings, model=speculation.model, revision=speculation.revision, hf_overrides={})
    remember = prepared.for_draft(own).remember
    source = find_source(own, remember)
    if source.config.get("model_type") in ASSISTANTS:
        config = remember("head", read_assistant_config, source.config)
        return _plan(settings, speculation, prepared, source, Gemma4Assistant, config)
    if not speculation.is_head:
        return None
    config = remember("head", _read_head_config, source.config)
    if config.source.model_type not in MLPS or not isinstance(source, SafetensorsSource):
        raise StartError(f"{speculation.model} {NO_HEAD}")
    return _plan(settings, speculation, prepared, source, Qwen3_5Head, config)


def make_room(settings: EngineConfig, served: ModelPlan, head: HeadPlan) -> ModelPlan:
    """For a head that was found after the served model's cache had been planned."""
    sizes, most = served.sizes.plus(head.memory), served.config.rope.max_positions
    free = served.prepared.bytes_read_ahead() + Machine().free_memory()
    cache = memory.plan_cache(settings, most, sizes, free)
    logger.info(
        "Its multi-token head takes %d MiB, which leaves a context of %d tokens and a KV cache of "
        "%d.",
        head.memory.weights // MIB,
        cache.max_len,
        cache.blocks * BLOCK_SIZE,
    )
    return replace(served, sizes=sizes, cache=cache)


def _read_head_config(raw: dict[str, Any]) -> ModelConfig:
    from corelm.model.load.config import read_model_config  # transformers is slow to import

    return read_model_config(raw, {})[1]


def _without_adapter(source: Source) -> Source:
    return source.base if isinstance(source, AdapterSource) else source


def _has_head(source: Source) -> bool:
    """`shapes` lists the skipped tensors too."""
    shapes = source.shapes if isinstance(source, SafetensorsSource) else ()
    return any(name.startswith("mtp.") for name in shapes)


def _plan(
    settings: EngineConfig,
    speculation: Speculation,
    prepared: PreparedCache,
    source: Source,
    family: type[DraftHead],
    config: ModelConfig,
) -> HeadPlan:
    """It is never compiled. Unless it is asked to differ, it is quantized as the model is, or
    else to int8, which halves a guess's cost and cannot change an answer."""
    rounding = asked_rounding(speculation.quantization, source.quantization, source.kind)
    if not (rounding or source.quantization):
        usual = None if DTYPES[settings.dtype] == "float32" else "int8"
        rounding = settings.quantization if settings.quantization in QUANTIZATIONS else usual
    bits = QUANTIZATIONS[rounding].bits if rounding else None
    own = replace(settings, model=source.files.name, quantization=rounding, enforce_eager=True)
    ops = replace(op_config(own), rescoring=rescoring_for(bits, is_draft=True))
    dtype = torch.float32 if DTYPES[own.dtype] == "float32" else torch.bfloat16
    kv_dtype = dtype if own.kv_cache_dtype == "auto" else getattr(torch, own.kv_cache_dtype)
    plan = ModelPlan(
        source, prepared.for_draft(own), family, config, ops, rounding, bits, dtype, kv_dtype
    )
    head = family(config, ops)
    source.open(head.skipped_tensors)
    if family is Qwen3_5Head and not _has_head(source):
        raise StartError(f"{source.files.name} {NO_HEAD}")
    rounds_table = bool(rounding) and not (settings.quantization or head.has_vocabulary)
    return HeadPlan(plan, head, rounds_table, _footprint(own, plan, head, rounds_table))


def _footprint(
    settings: EngineConfig, plan: ModelPlan, head: DraftHead, rounds_table: bool
) -> memory.Footprint:
    config, table = plan.config, plan.config.vocab_size * plan.config.hidden_size
    weights = (memory.count_parameters(head) - head.has_vocabulary * table) * _bits(plan)
    if head.has_vocabulary or rounds_table:
        is_rounded = plan.quantization and not head.clusters
        weights += table * (TABLE_BITS if is_rounded else 8 * plan.dtype.itemsize)
    # The states that each sequence may have waiting, and their copies on the way into the cache.
    rows = settings.max_num_seqs * (BLOCK_SIZE + MOST)
    rows += 8 * settings.step_tokens(settings.threads or Machine().threads())
    scratch = memory.logits_bytes(config.vocab_size) + 4 * rows * config.hidden_size
    block = head.has_cache * memory.cache_bytes(head, plan.kv_dtype)[0]
    return memory.Footprint(weights // 8, scratch, block, 0)


def _bits(plan: ModelPlan) -> int:
    """For a weight, with its share of the scales."""
    return plan.bits + 1 if plan.bits else 8 * plan.dtype.itemsize


def _active(*layers: Layer) -> int:
    idle = sum(op.idle_weights for layer in layers for op in layer.walk())
    return memory.count_parameters(*layers) - idle
