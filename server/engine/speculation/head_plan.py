"""Plans a head that guesses from the served model's states: where it is, and its memory."""

import logging
from dataclasses import dataclass, replace

import torch

from corelm.configs.engine import BLOCK_SIZE, DTYPES, EngineConfig
from corelm.configs.errors import StartError
from corelm.configs.machine import MIB, Machine
from corelm.configs.model import ModelConfig
from corelm.configs.quantization import QUANTIZATIONS, asked_rounding
from corelm.configs.rescoring import rescoring_for
from corelm.configs.speculation import MOST, Speculation
from corelm.model.drafters.qwen3_5 import MLPS, Qwen3_5Head
from corelm.model.layers import CausalLM
from corelm.model.load import memory
from corelm.model.load.plan import ModelPlan, op_config
from corelm.model.prepared.cache import PreparedCache
from corelm.model.sources import source_of
from corelm.model.sources.adapter import AdapterSource
from corelm.model.sources.base import Source
from corelm.model.sources.files import ModelFiles
from corelm.model.sources.safetensors import SafetensorsSource
from corelm.server.engine.pooling.settings import read_pooling

logger = logging.getLogger(__name__)

OTHER_TENSORS = ("model.", "lm_head.")
NO_HEAD = (
    "has no multi-token head (mtp.*): name a Qwen3.5 checkpoint in safetensors that has it as "
    "`model`, or choose another drafter"
)
TABLE_BITS = 9  # of a quantized vocabulary head, which reads four of them for each guess


@dataclass(frozen=True)
class HeadPlan:
    plan: ModelPlan
    rounds_table: bool  # whether a quantized copy of an unquantized vocabulary head is wanted
    memory: memory.Footprint

    def require_fit(self, settings: EngineConfig, served: ModelPlan) -> None:
        if read_pooling(served, settings.pooler_config):
            raise StartError("a model that embeds or reranks takes no head: choose another drafter")
        own, theirs = ((p.config.vocab_size, p.config.hidden_size) for p in (self.plan, served))
        if own != theirs:
            raise StartError(
                f"the head is for a model whose vocabulary and width are {own}, and this one's are "
                f"{theirs}: name the head that was trained for it"
            )

    def relative_size(self, served: ModelPlan, model: CausalLM) -> float:
        """The bytes that a guess reads, over those of the served model's step."""
        table, bits = memory.count_parameters(model.lm_head), _bits(served)
        table_bits = 4 if self.rounds_table or served.bits else bits
        own = _active(self.plan.declare()) * _bits(self.plan) + table * table_bits
        return own / (_active(model) - table) / bits


def has_own_head(served: ModelPlan) -> bool:
    return served.config.source.model_type in MLPS and _has_head(_without_adapter(served.source))


def plan_own_head(settings: EngineConfig, speculation: Speculation, served: ModelPlan) -> HeadPlan:
    if not has_own_head(served):
        raise StartError(f"{settings.model} {NO_HEAD}")
    source = source_of(_without_adapter(served.source).files)
    head = _plan(settings, speculation, served.prepared, source, served.config)
    head.require_fit(settings, served)
    return head


def plan_named_head(
    settings: EngineConfig, speculation: Speculation, prepared: PreparedCache
) -> HeadPlan | None:
    """None if no head is named."""
    if not (speculation.model and speculation.is_head):
        return None
    from corelm.model.load.config import read_model_config  # transformers is slow to import

    source = source_of(ModelFiles(speculation.model, speculation.revision, settings.download_dir))
    _, config = read_model_config(source.config, {})
    if config.source.model_type not in MLPS or not isinstance(source, SafetensorsSource):
        raise StartError(f"{speculation.model} {NO_HEAD}")
    return _plan(settings, speculation, prepared, source, config)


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
    config: ModelConfig,
) -> HeadPlan:
    """It is never compiled. Unless it is asked to differ, it is quantized as the model is."""
    rounding = asked_rounding(speculation.quantization, source.quantization, source.kind)
    if not (rounding or source.quantization) and settings.quantization in QUANTIZATIONS:
        rounding = settings.quantization
    bits = QUANTIZATIONS[rounding].bits if rounding else None
    own = replace(settings, model=source.files.name, quantization=rounding, enforce_eager=True)
    ops = replace(op_config(own), rescoring=rescoring_for(bits, is_draft=True))
    dtype = torch.float32 if DTYPES[own.dtype] == "float32" else torch.bfloat16
    kv_dtype = dtype if own.kv_cache_dtype == "auto" else getattr(torch, own.kv_cache_dtype)
    plan = ModelPlan(
        source, prepared.for_draft(own), Qwen3_5Head, config, ops, rounding, bits, dtype, kv_dtype
    )
    source.open(OTHER_TENSORS)
    if not _has_head(source):
        raise StartError(f"{source.files.name} {NO_HEAD}")
    rounds_table = bool(rounding and not settings.quantization)
    return HeadPlan(plan, rounds_table, _footprint(own, plan, rounds_table))


def _footprint(settings: EngineConfig, plan: ModelPlan, rounds_table: bool) -> memory.Footprint:
    head, config = plan.declare(), plan.config
    weights = memory.count_parameters(head) * _bits(plan)
    table = rounds_table * config.vocab_size * config.hidden_size * TABLE_BITS
    # The states that each sequence may have waiting, and their copies on the way into the cache.
    rows = settings.max_num_seqs * (BLOCK_SIZE + MOST)
    rows += 8 * settings.step_tokens(settings.threads or Machine().threads())
    scratch = memory.logits_bytes(config.vocab_size) + 4 * rows * config.hidden_size
    block, _ = memory.cache_bytes(head, plan.kv_dtype)
    return memory.Footprint((weights + table) // 8, scratch, block, 0)


def _bits(plan: ModelPlan) -> int:
    """For a weight, with its share of the scales."""
    return plan.bits + 1 if plan.bits else 8 * plan.dtype.itemsize


def _active(model: CausalLM) -> int:
    return memory.count_parameters(model) - sum(op.idle_weights for op in model.walk())
