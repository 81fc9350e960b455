"""Runs a prompt through a whole model, checking each op and then the logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from corelm.configs.engine import BLOCK_SIZE, EngineConfig
from corelm.configs.errors import StartError
from corelm.configs.machine import MIB, Machine
from corelm.model.check.kernels import Comparison, compare_ops
from corelm.model.load.builder import Builder
from corelm.model.load.loader import build_decoder
from corelm.model.load.memory import SCRATCH_BYTES
from corelm.model.run.batch import Chunk, flatten

DECODE_STEPS = 3
SCORED_TOKENS = 256  # the last ones; whole rows of logits are large
# By the weights' bits: several times what sound models show.
ALLOWED_DIVERGENCE = {None: 0.01, 8: 0.05, 4: 1.0}


@dataclass(frozen=True)
class Diagnosis:
    comparisons: list[Comparison]
    divergence: float  # mean KL from transformers in float32
    reference_is_finite: bool
    allowed_divergence: float

    @property
    def logits_agree(self) -> bool:
        return self.divergence <= self.allowed_divergence


@torch.inference_mode()
def diagnose(
    folder: Path, build: Builder, settings: EngineConfig, prompt: Sequence[int]
) -> Diagnosis:
    """No kernel falls back here: the logits are those of the kernels as they are."""
    if len(prompt) < DECODE_STEPS + 2:
        raise StartError(f"--prompt needs at least {DECODE_STEPS + 2} tokens")
    _require_memory(build)
    torch.set_num_threads(settings.threads or Machine().threads())
    prompt = prompt[: build.max_len]
    blocks = range(math.ceil(len(prompt) / BLOCK_SIZE))[::-1]
    build = replace(build, max_len=len(prompt), cache_blocks=len(blocks), state_slots=1)
    split = max(1, len(prompt) - DECODE_STEPS)
    steps = [[Chunk(prompt[:split], 0, blocks, min(split, SCORED_TOKENS))]]
    steps += [[Chunk([prompt[at]], at, blocks, 1)] for at in range(split, len(prompt))]

    comparisons = compare_ops(build, steps)
    reference = _reference(
        folder, build.config.source, prompt, sum(step[0].wanted for step in steps)
    )
    divergence = math.inf
    if not any(comparison.raised for comparison in comparisons):
        decoder = build_decoder(build)
        hidden = torch.cat([decoder(*flatten(chunks)) for chunks in steps])
        divergence = mean_divergence(reference, decoder.lm_head(hidden, 0)[0])
    allowed = ALLOWED_DIVERGENCE[build.weight_bits]
    return Diagnosis(comparisons, divergence, bool(reference.isfinite().all()), allowed)


def mean_divergence(reference_logits: Tensor, logits: Tensor) -> float:
    """KL, a row at a time, because it needs float64."""
    total = 0.0
    for rows in zip(reference_logits, logits, strict=True):
        expected, actual = (row.double().log_softmax(dim=0) for row in rows)
        total += float(expected.exp() @ (expected - actual))
    return total / len(logits)


def _require_memory(build: Builder) -> None:
    config = build.config
    tables = config.vocab_size * config.hidden_size * (1 if config.tied_head else 2)
    needed = 4 * (build.checkpoint.layer_parameters() + tables) + SCRATCH_BYTES
    if (missing := needed - Machine().free_memory()) > 0:
        raise StartError(
            f"the check holds the model in float32: allow {math.ceil(missing / MIB)} MiB more"
        )


def _reference(folder: Path, config: Any, prompt: Sequence[int], rows: int) -> Tensor:
    model: Any = AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32)
    return model(torch.tensor([prompt]), logits_to_keep=rows).logits[0]
