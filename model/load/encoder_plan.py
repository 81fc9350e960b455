"""Settles an encoder's family, head, ops, formats and memory before it is loaded."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from corelm.configs.engine import DTYPES, EngineConfig
from corelm.configs.errors import StartError, not_implemented
from corelm.configs.machine import MIB, Machine
from corelm.configs.quantization import QUANTIZATIONS, asked_rounding
from corelm.model.encoders.base import Encoder
from corelm.model.encoders.modules import Module, declare_modules
from corelm.model.load import memory
from corelm.model.load.plan import ModelPlan, op_config
from corelm.model.prepared.cache import PreparedCache
from corelm.model.sources import find_source
from corelm.model.sources.base import Shapes
from corelm.model.sources.safetensors import SINGLE
from corelm.ops.layer import Layer
from corelm.ops.linear import Linear

logger = logging.getLogger(__name__)

BODIES, CLASSIFIER = (
    ("Model", "ForMaskedLM", "ForPreTraining", "ForCausalLM"),
    "SequenceClassification",
)
# The tensors of heads that only training used, and tables that follow from config.json.
UNUSED = "cls.", "lm_head.", "decoder.", "pooler.", "head.", "classifier."
DERIVED = "embeddings.position_ids", "embeddings.token_type_ids"


@dataclass(frozen=True)
class EncoderPlan(ModelPlan):
    family: Any  # a subclass of Encoder
    modules: Sequence[Module] = ()
    classifies: bool = False

    @property
    def prefix(self) -> str:
        return ""  # the source takes it off

    def declare(self) -> Any:
        """An Encoder, with shapes and no data."""
        config = replace(self.config, rope=self.config.rope.up_to(self.cache.max_len))
        model: Encoder = self.family(config, self.ops)
        model.head = [*declare_modules(self.modules, config.hidden_size, self.ops)]
        if self.classifies:
            model.head = model.classifier(config, self.ops)
        model.assign_paths()
        return model

    def shapes_of(self, layer: Layer, key: str = "weight") -> Shapes:
        shapes, stored = super().shapes_of(layer, key), f"{self.family.layers_name}."
        return {name.replace("layers.", stored, 1): shape for name, shape in shapes.items()}

    @property
    def width(self) -> int:
        """Of a result."""
        widths = [part.outputs for part in self.declare().head if isinstance(part, Linear)]
        return widths[-1] if widths else self.config.hidden_size


def plan_encoder(settings: EngineConfig, prepared: PreparedCache) -> EncoderPlan:
    """From the small files alone. `with_weights` completes it."""
    source = find_source(settings, prepared.remember)
    family, config = prepared.remember("config", _read_config, source.config, settings.hf_overrides)
    for warning in config.warnings:
        logger.warning("%s", warning)
    name = (config.source.architectures or ["Model"])[0]
    if not name.endswith((*BODIES, CLASSIFIER)):
        raise not_implemented(f"the architecture {name}")
    if (settings.max_model_len or 0) > (most := config.rope.max_positions):
        raise StartError(f"--max-model-len is too long for {settings.model}: use up to {most}")
    quantization = asked_rounding(settings.quantization, source.quantization, source.kind)
    bits = QUANTIZATIONS[quantization].bits if quantization else None
    ops, cache = op_config(settings).uncompiled(), memory.CachePlan(0, 0, most)
    plan = EncoderPlan(source, prepared, family, config, ops, quantization, bits, cache=cache)
    source.folder = source.files.download(["config.json"])
    return replace(plan, classifies=name.endswith(CLASSIFIER))


def with_weights(
    plan: EncoderPlan, settings: EngineConfig, step_tokens: int, beside: memory.Footprint
) -> EncoderPlan:
    """Downloads them, unless the model cannot be declared."""
    model: Encoder = plan.declare()
    wanted = [p.name for part in model.walk() for p in part.parameters]
    unused = [start for start in UNUSED if not any(name.startswith(start) for name in wanted)]
    plan.source.open((*unused, *DERIVED))
    for module in plan.modules:
        if not (plan.source.folder / module.folder / SINGLE).exists():
            raise StartError(
                f"{module.folder} has no {SINGLE}, and only safetensors are read: load the model "
                "with sentence-transformers, and save it again"
            )
    is_auto = DTYPES[settings.dtype] == "auto"
    dtype = _fastest_dtype(plan, model) if is_auto else getattr(torch, DTYPES[settings.dtype])
    widths = sum(
        2 * op.inputs + op.outputs for op in model.layers[0].walk() if isinstance(op, Linear)
    )
    scratch = 4 * max(step_tokens, plan.cache.max_len) * widths
    sizes = memory.Footprint(memory.count_parameters(model) * dtype.itemsize, scratch, 0, 0)
    needed = sizes.weights + scratch + beside.weights + beside.scratch
    if needed > (free := Machine().free_memory()):
        raise StartError(
            f"{settings.model} needs {needed // MIB} MiB, and {free // MIB} MiB are free: allow "
            "more, or lower --max-model-len"
        )
    cache = plan.cache._replace(spare_bytes=free - needed)
    return replace(plan, dtype=dtype, sizes=sizes, cache=cache)


def _fastest_dtype(plan: EncoderPlan, model: Encoder) -> torch.dtype:
    """Most encoders are published in float32, but only bfloat16 has the CPU's faster products."""
    names = [
        name
        for op in model.layers[0].walk()
        if isinstance(op, Linear)
        for name in plan.shapes_of(op)
    ]
    is_exact = {plan.source.types.get(name) for name in names} == {"BF16"}
    return torch.bfloat16 if is_exact or plan.ops.multiplies_in_bfloat16 else torch.float32


def _read_config(*settings: Any) -> Any:
    from corelm.model.load.encoder_config import (
        read_encoder_config,
    )  # transformers is slow to import

    return read_encoder_config(*settings)
