"""Measures a checkpoint that has just been written against its original."""

import math
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from corelm.configs.errors import StartError
from corelm.model.check.against_transformers import mean_divergence
from corelm.model.check.at_start import sound_ops
from corelm.model.load.plan import ModelPlan
from corelm.model.quantize.layerwise import LayerwiseModel
from corelm.model.quantize.products import table_product
from corelm.model.quantize.streams import Texts, TextStream, cache_for
from corelm.model.sources import source_of
from corelm.model.sources.files import ModelFiles
from corelm.ops.capped_head import CappedHead
from corelm.ops.vocabulary import VocabHead


@torch.inference_mode()
def measure_divergence(original: ModelPlan, folder: Path, texts: Texts) -> float:
    """The mean KL. `original` is planned for the quantization that `folder` holds."""
    original, source = replace(original, quantization=None), source_of(ModelFiles(str(folder)))
    source.open(())
    stored = replace(original, source=source)  # a new plan would need memory for all its layers
    expected, exact_head = _run(original, texts, "Running the original")
    actual, head = _run(stored, texts, "Running the checkpoint")
    head.load(head.weight.as_head(head.kernels) if head.uses_kernel else head.weight)
    divergences = []
    for exact, rounded in zip(expected, actual, strict=True):
        logits = table_product(exact, exact_head.weight)
        logits = head.soft_cap(logits) if isinstance(head, CappedHead) else logits
        divergences.append(mean_divergence(logits, head(rounded, 0)[0]))
    if not math.isfinite(divergence := fmean(divergences, [*map(len, actual)])):
        raise StartError("the logits are not finite: the weights may be damaged")
    return divergence


def _run(plan: ModelPlan, texts: Texts, action: str) -> tuple[list[Tensor], VocabHead]:
    """The final hidden states, and the head that takes them."""
    plan = replace(plan, ops=sound_ops(plan), cache=cache_for(texts))
    network = LayerwiseModel(plan)
    stream = TextStream(network.model, texts, plan.cache)
    for layer in network.layers(action):
        network.loader.prepare(layer)
        stream.advance(layer)
    return stream.hidden_states(network.model), network.model.lm_head
