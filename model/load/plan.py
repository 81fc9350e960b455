"""Settles a model's dtype, ops and memory, and refuses what cannot work, before it is loaded."""

import logging
from pathlib import Path

import torch

from corelm.configs.engine import BLOCK_SIZE, DTYPES, EngineConfig
from corelm.configs.errors import StartError
from corelm.configs.machine import MIB, Machine
from corelm.configs.ops import OpConfig
from corelm.model.families.registry import read_config
from corelm.model.load.builder import Builder
from corelm.model.load.checkpoint import Checkpoint
from corelm.model.load.hub import read_json
from corelm.model.load.memory import cache_dtype, footprint, plan_cache
from corelm.model.run.compile import require_compiler
from corelm.ops import CustomOp
from corelm.ops.runtime.isa import choose_level

logger = logging.getLogger(__name__)


def plan_model(folder: Path, settings: EngineConfig) -> Builder:
    ops = _op_config(settings)
    family, config = read_config(read_json(folder / "config.json"), settings.hf_overrides)
    mixers = {index: family.mixers[kind] for index, kind in enumerate(config.layer_types)}
    checkpoint = Checkpoint(folder, family.skipped_tensors)
    dtype_name = DTYPES[settings.dtype]
    dtype = checkpoint.exact_dtype() if dtype_name == "auto" else getattr(torch, dtype_name)
    if dtype_name == "auto" and dtype == torch.float32 and not settings.weight_bits:
        logger.info("float32 keeps these weights exact. --dtype bfloat16 is faster and smaller.")
    sizes = footprint(settings, config, mixers.values(), checkpoint.layer_parameters(), dtype)
    if sizes.state and settings.speculative_config:
        raise StartError(
            "--speculative-config is not implemented for models with recurrent layers, such as "
            f"{config.source.model_type}, whose state cannot take back a wrong guess: leave it out"
        )
    plan = plan_cache(settings, config.max_positions, sizes, Machine().free_memory())
    logger.info(
        "%s in %s. Context: %d tokens. KV cache: %d tokens in %s, up to %d MiB as it is used.",
        config.source.model_type,
        settings.quantization or str(dtype).removeprefix("torch."),
        plan.max_len,
        plan.blocks * BLOCK_SIZE,
        str(cache_dtype(settings, dtype)).removeprefix("torch."),
        plan.blocks * sizes.block // MIB,
    )
    if plan.slots:
        states = plan.slots * sizes.state // MIB
        logger.info("Recurrent states: %d, up to %d MiB as they are used.", plan.slots, states)
    return Builder(
        config=config,
        checkpoint=checkpoint,
        mixers=mixers,
        norm_type=family.norm,
        ops=ops,
        dtype=dtype,
        weight_bits=settings.weight_bits,
        cache_dtype=cache_dtype(settings, dtype),
        max_len=plan.max_len,
        cache_blocks=plan.blocks,
        state_slots=plan.slots,
        spare_bytes=plan.spare_bytes,
    )


def _op_config(settings: EngineConfig) -> OpConfig:
    entries = tuple(settings.compilation_config.get("custom_ops", ()))
    ops = OpConfig(choose_level(settings.isa), settings.is_compiled, entries)
    for entry in entries:
        if entry[0] in "+-" and entry[1:] not in CustomOp.registry:
            logger.warning(
                "custom_ops: there is no op %s. The ops: %s.",
                entry[1:],
                ", ".join(CustomOp.registry),
            )
    if ops.compiled:
        require_compiler()
    return ops
