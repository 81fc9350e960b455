"""Gives a declared encoder its tensors, a layer at a time."""

from dataclasses import replace
from typing import Any

import torch

from corelm.model.encoders.base import Encoder, Text, pack
from corelm.model.layers import ALL_ROWS
from corelm.model.load.encoder_plan import EncoderPlan
from corelm.model.load.loader import Loader
from corelm.model.load.quantizing import SizeEstimator
from corelm.ops.custom_op import CustomOp, intercept_ops
from corelm.ops.encoding import Activation, BidirectionalAttention, LayerNorm
from corelm.ops.formats.plain import PlainWeight
from corelm.ops.layer import Layer
from corelm.ops.runtime.memory import release_freed_memory
from corelm.ops.vocabulary import Embedding


def load_encoder(plan: EncoderPlan, sample_words: int | None = None) -> Encoder:
    """With `sample_words`, for checks: that much of the vocabulary, and each kind of layer once."""
    model: Encoder = plan.declare()
    loader, exact = Loader(plan), Loader(replace(plan, dtype=torch.float32))
    if sample_words:
        kinds = plan.config.layer_types
        model.layers = [model.layers[kinds.index(kind)] for kind in dict.fromkeys(kinds)]
    for part in model.children():
        if part not in model.layers:
            _load_outer(part, exact if part in model.head else loader, sample_words)
    batch, estimator = pack([Text([0])]), EncoderSizes(plan.config.hidden_size)
    with intercept_ops(estimator.result_sizes):
        sizes = model.embed(batch)
    loader = exact if plan.quantization else loader  # so that no weight is rounded twice
    for layer in model.layers:
        loader.bind(layer)
        if plan.quantization:
            with intercept_ops(estimator.result_sizes):
                sizes = layer(*sizes, batch.layout, ALL_ROWS)
            loader.quantizer.input_sizes.update(estimator.input_sizes.items())
        loader.prepare(layer)
        release_freed_memory()
    for op in model.walk():
        if isinstance(op, BidirectionalAttention):
            op.in_bfloat16 = plan.dtype == torch.bfloat16
    if not sample_words:
        plan.source.refuse_leftovers()
    return model


def _load_outer(part: Layer, loader: Loader, words: int | None) -> None:
    loader.bind(part)
    loader.prepare(part)
    for table in part.walk():
        if isinstance(table, Embedding) and isinstance(table.weight, PlainWeight):
            table.load(
                PlainWeight(table.weight.tensor[:words].clone())
            )  # else the file stays mapped


class EncoderSizes(SizeEstimator):
    """BERT's layers begin with no norm, so each layer's sizes are handed to the next."""

    def result_sizes(self, op: CustomOp, *args: Any) -> Any:
        match op, args:
            case LayerNorm(), [_, *residual]:
                # Normalized features are uneven too, so a small weight may hide a large input.
                powers = op.weight.square() + op.bias.square()
                sizes = (powers + powers.mean()).sqrt()[None]
                return (sizes, *residual) if op.returns_sum else sizes
            case BidirectionalAttention(), [query, _, value, _]:
                return value.repeat_interleave(query.shape[1] // value.shape[1], 1).flatten(1)
            case Activation(), [x]:  # without a gate, a size says little: it may be all below zero
                return torch.mul(*x.chunk(2, dim=-1)) if op.is_gated else torch.ones_like(x)
        return super().result_sizes(op, *args)
