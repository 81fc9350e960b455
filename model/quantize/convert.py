"""Quantizes a checkpoint one layer at a time."""

import math
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from corelm.configs.errors import StartError
from corelm.configs.machine import MIB, Machine
from corelm.model.check.at_start import sound_ops
from corelm.model.load.experts import read_expert
from corelm.model.load.memory import FIXED_SCRATCH_BYTES, count_parameters
from corelm.model.load.plan import ModelPlan
from corelm.model.load.quantizing import Quantizer, unquantized
from corelm.model.quantize.candidates import Candidates, quantized_linears
from corelm.model.quantize.error_feedback import feedback_for, round_with_feedback
from corelm.model.quantize.layerwise import LayerwiseModel
from corelm.model.quantize.routed import RoutedInputs
from corelm.model.quantize.statistics import InputMoment, InputStatistics
from corelm.model.quantize.streams import Texts, TextStream, cache_for
from corelm.model.quantize.widths import (
    PROBE_LENGTH,
    WIDTHS,
    choose_wide,
    probe_count,
    rounding_costs,
)
from corelm.model.quantize.writer import CheckpointWriter
from corelm.model.sources.experts import expert_shapes
from corelm.ops.attention import PagedAttention
from corelm.ops.custom_op import CustomOp
from corelm.ops.experts import Experts
from corelm.ops.formats.codebook import Codes
from corelm.ops.formats.integer import Bytes, round_to_integers
from corelm.ops.formats.scanned_head import round_head
from corelm.ops.formats.weight import Weight
from corelm.ops.layer import Layer
from corelm.ops.linear import Linear

CALIBRATION_FORMAT = "int8"  # what the calibration text runs on: faster, and near enough
EXPERT_DOWN_BITS = 5  # in every setting: rounding costs the most for each weight there


@torch.inference_mode()
def quantize_checkpoint(
    plan: ModelPlan, bits: int, calibration: Texts, held_out: Texts, writer: CheckpointWriter
) -> None:
    """Gives the writer every tensor."""
    for checked in (None, "int8", "int5"):
        plan = replace(plan, ops=sound_ops(replace(plan, quantization=checked)))
    plan = replace(plan, quantization=None, cache=cache_for([*calibration, *held_out]))
    (narrow, wide, share), ops = WIDTHS[bits], quantized_linears(*plan.declare().layers)
    with TemporaryDirectory(dir=writer.folder) as folder:
        candidates = Candidates(Path(folder))
        Converter(plan, bits, writer, candidates).run(calibration)
        writer.make_room()
        chosen = choose_wide(ops, rounding_costs(plan, candidates, narrow, held_out), share)
        for op in ops:
            codes = candidates.get(op, wide if op.path in chosen else narrow)
            writer.add_stacked(plan.shapes_of(op), codes)


def require_memory(plan: ModelPlan, tokens: int) -> None:
    """Calibration holds the texts' residual stream, and a layer with its moments and a Cholesky
    factor. The choice of widths then holds a layer and a branch for each matrix."""
    model, row = plan.declare(), 4 * plan.config.hidden_size
    layers, stream = model.distinct_layers(), tokens * row
    beside = 4 * tokens * math.prod(getattr(layers[0], "token_input_shape", [0]))
    most = largest = 0
    for layer in layers:
        moments = sum(op.inputs**2 for op in layer.walk() if isinstance(op, Linear))
        experts = sum(op.sparse_weights for op in layer.walk()) * plan.dtype.itemsize
        most = max(most, 8 * moments + (experts and experts + 2 * stream))
        largest = max(largest, count_parameters(layer) * plan.dtype.itemsize)
    branch = probe_count(len(model.layers)) * PROBE_LENGTH * row
    choosing = largest + branch * len(quantized_linears(*model.layers))
    calibrating, free = most + (stream + beside) * 5 // 4, Machine().free_memory()
    if (missing := max(calibrating, choosing) + FIXED_SCRATCH_BYTES - free) > 0:
        other_way = ", or lower --tokens" if choosing + FIXED_SCRATCH_BYTES <= free else ""
        raise StartError(f"allow {math.ceil(missing / MIB)} MiB more memory{other_way}")


class Converter:
    """Linear layers go to `candidates`, and all else to the writer."""

    def __init__(
        self, plan: ModelPlan, bits: int, writer: CheckpointWriter, candidates: Candidates
    ) -> None:
        self.plan, self.bits, self.writer, self.candidates = plan, bits, writer, candidates
        self.original = LayerwiseModel(plan)
        self.model, self.loader = self.original.model, self.original.loader

    def run(self, calibration: Texts) -> None:
        self._copy_unquantized_tensors()
        self.calibration = TextStream(self.model, calibration, self.plan.cache)
        for layer in self.original.layers("Quantizing"):
            self._convert_layer(layer)
        self.writer.make_room()
        self._round_tables()
        self.plan.source.refuse_leftovers()

    def _convert_layer(self, layer: Layer) -> None:
        originals = {op: op.weight for op in quantized_linears(layer)}
        self.loader.prepare(layer)
        for linear, weight in originals.items():
            linear.weight = weight
        quantizer = Quantizer(CALIBRATION_FORMAT, self.plan.config.hidden_size)
        quantizer.observe(layer)
        for linear, weight in originals.items():
            [linear.weight] = self.loader.convert(linear, quantizer.round(linear, [weight]))
        statistics = InputStatistics()
        self.calibration.advance(layer, statistics.observe)

        for op in layer.walk():
            if isinstance(op, Linear) and op.may_be_quantized:
                del op.weight
                widths = WIDTHS[self.bits].narrow, WIDTHS[self.bits].wide
                rounded = _round(op, originals.pop(op), statistics.take_moment(op), *widths)
                for bits, codes in zip(widths, rounded, strict=True):
                    self.candidates.add(op, bits, codes)
            elif isinstance(op, Experts):
                self._round_experts(op, RoutedInputs(op, *statistics.take_routed(op)))
            elif isinstance(op, PagedAttention) and op.cache_spec:
                self.writer.add(f"{self.plan.parent_of(op)}.kv_balance", statistics.kv_balance(op))

    def _round_experts(self, op: Experts, inputs: RoutedInputs) -> None:
        op.clear()
        for index in range(op.count):
            weights = read_expert(self.plan, op, index)
            shapes = expert_shapes(self.plan.prefix + op.path, index, op.width, op.hidden_size)
            moments, widths = inputs.moments(index, weights[0]), (self.bits, EXPERT_DOWN_BITS)
            for names, weight, moment, bits in zip(shapes, weights, moments, widths, strict=True):
                self.writer.add_stacked(names, *_round(op, weight, moment, bits))
            self.plan.source.close()

    def _copy_unquantized_tensors(self) -> None:
        quantized = {self.model.embed_tokens, self.model.lm_head}
        quantized.update(quantized_linears(*self.model.layers))
        for layer in self.model.walk():
            for key in {
                p.key for p in layer.parameters if not (p.is_matrix and layer in quantized)
            }:
                for name, shape in self.plan.shapes_of(layer, key).items():
                    self.writer.add(name, self.plan.source.tensor(name, *shape))
        self.plan.source.close()

    def _round_tables(self) -> None:
        """A tied table is stored once, as the embedding."""
        embedding, head = self.model.embed_tokens, self.model.lm_head
        squares = [x.square().mean(dim=0) for x in self.calibration.hidden_states(self.model)]
        del self.calibration, self.model.stack
        sizes, is_tied = torch.stack(squares).mean(dim=0).sqrt(), embedding.weight is head.weight
        for layer in (embedding,) if is_tied else (embedding, head):
            weight, [name] = unquantized(layer.weight), self.plan.shapes_of(layer)
            _require_finite(name, weight, sizes)
            table = round_head(head.kernels, weight, sizes if is_tied or layer is head else None)
            self.writer.add_table(name, table)


def _round(op: CustomOp, plain: Weight, inputs: InputMoment, *widths: int) -> list[Codes | Bytes]:
    weight = unquantized(plain)
    _require_finite(op.path, weight, inputs.moment.diagonal())
    feedback = feedback_for(weight, inputs)
    return [
        round_to_integers(op.kernels, weight, bits, inputs.usual_sizes).to_bytes()
        if bits == 8
        else round_with_feedback(op.kernels, weight, bits, feedback)
        for bits in widths
    ]


def _require_finite(name: str, weight: Tensor, input_sizes: Tensor) -> None:
    if not (input_sizes.isfinite().all() and weight.sum().isfinite()):
        raise StartError(f"{name} meets NaN or infinity: the weights may be damaged")
