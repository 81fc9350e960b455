"""Runs a prompt through a whole model, checking each op and then the logits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from corelm.configs.engine import BLOCK_SIZE, EngineConfig
from corelm.configs.errors import StartError
from corelm.configs.machine import MIB, Machine
from corelm.configs.quantization import QUANTIZATIONS
from corelm.model.check.kernels import Comparison, compare_ops
from corelm.model.layers import CausalLM
from corelm.model.load.config import transformers_config
from corelm.model.load.loader import Loader, load_model
from corelm.model.load.memory import (
    FIXED_SCRATCH_BYTES,
    LEAST_ACTIVATION_BYTES,
    CachePlan,
    weight_bytes,
)
from corelm.model.load.plan import ModelPlan
from corelm.model.run.batch import Chunk, flatten
from corelm.model.sources.base import Matrix

DECODE_STEPS = 3
SCORED_TOKENS = 256  # the last ones; whole rows of logits are large
# Several times what sound models show. transformers gets a quantized source's rounded weights.
ALLOWED_DIVERGENCE, ALLOWED_IF_INPUTS_ARE_ROUNDED = 0.01, 0.05
STACKED_EXPERTS = {"gate_up_proj": 0, "down_proj": 1}  # transformers holds them in one tensor


@dataclass(frozen=True)
class Diagnosis:
    comparisons: list[Comparison]
    divergence: float  # mean KL from transformers in float32
    reference_is_finite: bool
    usual_limit: float
    # transformers' own KL in bfloat16. It is measured only if ours, in bfloat16, passes the limit.
    bfloat16_divergence: float | None

    @property
    def allowed_divergence(self) -> float:
        return max(self.usual_limit, self.bfloat16_divergence or 0)

    @property
    def logits_agree(self) -> bool:
        return self.divergence <= self.allowed_divergence


@torch.inference_mode()
def diagnose(
    plan: ModelPlan,
    settings: EngineConfig,
    prompt: Sequence[int],
    start: Callable[[ModelPlan], CausalLM],
) -> Diagnosis:
    """`start` must let no kernel fall back, so that the logits are those of the kernels."""
    if len(prompt) < DECODE_STEPS + 2:
        raise StartError(f"--prompt needs at least {DECODE_STEPS + 2} tokens")
    _require_memory(plan)
    torch.set_num_threads(settings.threads or Machine().threads())
    prompt = prompt[: plan.cache.max_len]
    blocks = range(math.ceil(len(prompt) / BLOCK_SIZE))[::-1]
    plan = replace(plan, cache=CachePlan(len(blocks), slots=1, max_len=len(prompt)))
    length, split = len(prompt), max(1, len(prompt) - DECODE_STEPS)
    steps = [[Chunk(prompt[:split], 0, blocks, min(split, SCORED_TOKENS), text_length=length)]]
    steps += [
        [Chunk([prompt[at]], at, blocks, 1, text_length=length)] for at in range(split, len(prompt))
    ]

    comparisons = compare_ops(plan, load_model, steps)
    rows = sum(step[0].wanted for step in steps)
    reference = _transformers_logits(plan, settings, torch.float32, prompt, rows)
    divergence = math.inf
    allowed = (
        ALLOWED_IF_INPUTS_ARE_ROUNDED
        if plan.source.quantization or plan.source.expert_bits
        else ALLOWED_DIVERGENCE
    )
    if plan.quantization:
        allowed = QUANTIZATIONS[plan.quantization].most_divergence
    if not any(comparison.raised for comparison in comparisons):
        divergence = mean_divergence(reference, _our_logits(start(plan), steps))
    in_bfloat16 = None
    if allowed < divergence < math.inf and plan.kv_dtype == torch.bfloat16:
        rounded = _transformers_logits(plan, settings, torch.bfloat16, prompt, rows)
        in_bfloat16 = mean_divergence(reference, rounded)
    return Diagnosis(
        comparisons, divergence, bool(reference.isfinite().all()), allowed, in_bfloat16
    )


def mean_divergence(reference_logits: Tensor, logits: Tensor) -> float:
    """KL, a row at a time, because it needs float64."""
    total = 0.0
    for rows in zip(reference_logits, logits, strict=True):
        expected, actual = (row.double().log_softmax(dim=0) for row in rows)
        total += float(expected.exp() @ (expected - actual))
    return total / len(logits)


def _require_memory(plan: ModelPlan) -> None:
    weights = weight_bytes(plan.declare(), plan.config.tied_head, torch.float32, None)
    needed = weights + FIXED_SCRATCH_BYTES + LEAST_ACTIVATION_BYTES
    if (missing := needed - Machine().free_memory()) > 0:
        raise StartError(
            f"the check holds the model in float32: allow {math.ceil(missing / MIB)} MiB more"
        )


def _our_logits(model: CausalLM, steps: Sequence[Sequence[Chunk]]) -> Tensor:
    return model.lm_head(torch.cat([model(*flatten(chunks)) for chunks in steps]), 0)[0]


def _transformers_logits(
    plan: ModelPlan, settings: EngineConfig, dtype: torch.dtype, prompt: Sequence[int], rows: int
) -> Tensor:
    model = transformers_model(plan, settings, dtype)
    return model(torch.tensor([prompt]), logits_to_keep=rows).logits[0]


def transformers_model(plan: ModelPlan, settings: EngineConfig, dtype: torch.dtype) -> Any:
    config = transformers_config(plan.source.config, settings.hf_overrides)
    config.tie_word_embeddings |= not plan.has_head
    options = {"dtype": dtype, "experts_implementation": "eager"}  # which takes any width
    model: Any
    if not plan.source.suits_transformers:
        model = AutoModelForCausalLM.from_config(config, **options).eval()
        _load_restored_weights(model, plan)
    else:
        renamed = {r"^language_model\.": ""}  # the text model inside Gemma 3
        if plan.prefix == "model.language_model.":
            renamed = {r"^model\.language_model\.": "model."}
        model = AutoModelForCausalLM.from_pretrained(
            plan.source.folder, config=config, key_mapping=renamed, **options
        )
    return model


def _load_restored_weights(theirs: Any, plan: ModelPlan) -> None:
    """transformers cannot read these files, so it gets the weights that they stand for."""
    tables = Loader(plan).read_tables(plan.declare())
    table_weights = [torch.nn.Parameter(_restored(t).to(theirs.dtype), False) for t in tables]
    for name, parameter in theirs.model.state_dict().items():
        if name != "embed_tokens.weight":
            parameter.data.copy_(_restored_tensor(plan, plan.prefix + name, parameter.shape))
    theirs.model.embed_tokens.weight, theirs.lm_head.weight = table_weights[0], table_weights[-1]


def _restored_tensor(plan: ModelPlan, name: str, shape: torch.Size) -> Tensor:
    source, (parent, _, kind) = plan.source, name.rpartition(".")
    if kind in STACKED_EXPERTS:
        hidden = plan.config.hidden_size
        sizes = shape[0], shape[2] if kind == "down_proj" else shape[1] // 2, hidden
        is_turned = plan.config.source.model_type == "gpt_oss"  # with gate and up in turns, too
        if is_turned:
            sizes = shape[0], shape[1] if kind == "down_proj" else shape[2] // 2, hidden
        experts = (source.expert(parent, index, sizes, plan.kernels) for index in range(shape[0]))
        stacked = torch.stack([_restored(pair[STACKED_EXPERTS[kind]]) for pair in experts])
        if is_turned and kind == "gate_up_proj":
            stacked = torch.stack(stacked.chunk(2, dim=1), dim=2).flatten(1, 2)
        return stacked.mT if is_turned else stacked
    if len(shape) == 2 and kind == "weight":
        return _restored(source.matrix({name: tuple(shape)}, plan.kernels))
    return source.tensor(name, *shape)


def _restored(matrix: Matrix) -> Tensor:
    if isinstance(matrix, Tensor):
        return matrix
    return torch.cat([matrix.rows(ids) for ids in torch.arange(matrix.outputs).split(1024)])
