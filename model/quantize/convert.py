"""Quantizes a checkpoint one layer at a time, and measures what that costs on other text."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import torch
from tqdm import tqdm

from corelm.configs.errors import StartError
from corelm.configs.machine import MIB, Machine
from corelm.model.check.against_transformers import mean_divergence
from corelm.model.check.at_start import sound_ops
from corelm.model.load.experts import read_expert
from corelm.model.load.loader import Loader
from corelm.model.load.memory import FIXED_SCRATCH_BYTES
from corelm.model.load.plan import ModelPlan
from corelm.model.load.quantizing import Quantizer, unquantized
from corelm.model.quantize.error_feedback import round_with_feedback
from corelm.model.quantize.routed import RoutedInputs
from corelm.model.quantize.statistics import InputMoment, InputStatistics
from corelm.model.quantize.streams import TextStream, cache_for
from corelm.model.quantize.writer import CheckpointWriter
from corelm.model.sources.base import Shapes
from corelm.model.sources.experts import expert_shapes
from corelm.model.sources.stored import stem
from corelm.ops.attention import PagedAttention
from corelm.ops.capped_head import CappedHead
from corelm.ops.custom_op import CustomOp, intercept_ops
from corelm.ops.experts import Experts
from corelm.ops.formats.codebook import CodebookWeight, Codes
from corelm.ops.formats.integer import Bytes, round_to_integers
from corelm.ops.formats.scanned_head import round_head
from corelm.ops.formats.weight import Weight
from corelm.ops.layer import Layer
from corelm.ops.linear import Linear
from corelm.ops.runtime.memory import release_freed_memory

Texts = Sequence[Sequence[int]]
# Rounding costs the most for each weight in these projections, and in the last layers.
FIVE_BITS_IN_INT4, EIGHT_BITS_IN_INT5 = (".down_proj", ".w2", ".output_linear"), ".o_proj"
LAST_LAYERS = 1 / 16  # this share of the layers has eight bits in int5, apart from their experts
CALIBRATION_FORMAT = "int8"  # what the calibration text runs on: faster, and near enough


@torch.inference_mode()
def quantize_checkpoint(
    plan: ModelPlan, bits: int, calibration: Texts, held_out: Texts, writer: CheckpointWriter
) -> float:
    """Gives the writer every tensor. Returns the mean KL from the original on `held_out`."""
    for checked in (None, "int8", "int5"):
        plan = replace(plan, ops=sound_ops(replace(plan, quantization=checked)))
    plan = replace(plan, quantization=None, cache=cache_for([*calibration, *held_out]))
    divergence = Converter(plan, bits, writer).run(calibration, held_out)
    if not math.isfinite(divergence):
        raise StartError("the logits are not finite: the weights may be damaged")
    return divergence


def require_memory(plan: ModelPlan, tokens: int) -> None:
    """For the texts' residual stream, and for a layer with its moments and a Cholesky factor."""
    most, stream, layers = 0, 4 * tokens * plan.config.hidden_size, plan.declare().distinct_layers()
    beside = 4 * tokens * math.prod(getattr(layers[0], "token_input_shape", [0]))
    for layer in layers:
        moments = sum(op.inputs**2 for op in layer.walk() if isinstance(op, Linear))
        experts = sum(op.sparse_weights for op in layer.walk()) * plan.dtype.itemsize
        most = max(most, 8 * moments + (experts and experts + 2 * stream))
    needed = most + (stream + beside) * 5 // 4 + FIXED_SCRATCH_BYTES
    if (missing := needed - Machine().free_memory()) > 0:
        raise StartError(f"lower --tokens, or allow {math.ceil(missing / MIB)} MiB more memory")


class Converter:
    def __init__(self, plan: ModelPlan, bits: int, writer: CheckpointWriter) -> None:
        self.plan, self.bits, self.writer = plan, bits, writer
        self.model, self.loader = plan.declare(), Loader(plan)
        self.layer_count = len(self.model.layers)

    def run(self, calibration: Texts, held_out: Texts) -> float:
        model, cache = self.model, self.plan.cache
        for layer in model.other_outer_layers():
            self.loader.bind(layer)
        self._copy_unquantized_tensors()
        self._load_tables()
        self.calibration = TextStream(model, calibration, cache)
        self.exact, self.rounded = (TextStream(model, held_out, cache) for _ in range(2))
        del model.embed_tokens.weight, model.lm_head.weight
        for _ in tqdm(range(self.layer_count), "Quantizing", unit="layer", mininterval=2):
            self._convert_layer(model.layers.pop(0))
        self.writer.make_room()
        release_freed_memory()
        self._load_tables()
        head = self._round_tables()
        self.plan.source.refuse_leftovers()
        return self._divergence(head)

    def _convert_layer(self, layer: Layer) -> None:
        self.loader.bind(layer)
        linears = (op for op in layer.walk() if isinstance(op, Linear))
        originals = {op: op.weight for op in linears if op.may_be_quantized}
        self.loader.prepare(layer)
        self.exact.advance(layer)

        for linear, weight in originals.items():
            linear.weight = weight
        quantizer = Quantizer(CALIBRATION_FORMAT, self.plan.config.hidden_size)
        quantizer.observe(layer)
        for linear, weight in originals.items():
            [linear.weight] = self.loader.convert(linear, quantizer.round(linear, [weight]))
        statistics = InputStatistics()
        with intercept_ops(statistics.observe):
            self.calibration.advance(layer)

        for op in layer.walk():
            if isinstance(op, Linear) and op.may_be_quantized:
                weight, shapes = originals.pop(op), self.plan.shapes_of(op)
                rounded = self._round(op, weight, shapes, statistics.take_moment(op))
                [op.weight] = self.loader.convert(op, [rounded])
            elif isinstance(op, Experts):
                self._round_experts(op, RoutedInputs(op, *statistics.take_routed(op)))
            elif isinstance(op, PagedAttention) and op.cache_spec:
                self.writer.add(f"{self.plan.parent_of(op)}.kv_balance", statistics.kv_balance(op))
        self.rounded.advance(layer)

    def _round_experts(self, op: Experts, inputs: RoutedInputs) -> None:
        op.clear()
        for index in range(op.count):
            weights = read_expert(self.plan, op, index)
            shapes = expert_shapes(self.plan.prefix + op.path, index, op.width, op.hidden_size)
            parts = zip(weights, shapes, inputs.moments(index, weights[0]), strict=True)
            op.add_expert(index, *self.loader.convert(op, [self._round(op, *p) for p in parts]))
            self.plan.source.close()

    def _round(self, op: CustomOp, plain: Weight, shapes: Shapes, inputs: InputMoment) -> Weight:
        """`shapes` names the checkpoint's matrices that `plain` stacks."""
        weight = unquantized(plain)
        if not (inputs.moment.diagonal().isfinite().all() and weight.sum().isfinite()):
            raise StartError(f"{op.path} meets NaN or infinity: the weights may be damaged")
        bits, first = self._bits_for(op, stem(min(shapes))), 0
        rounded: Weight
        codes: Codes | Bytes
        if bits == 8:
            rounded = round_to_integers(op.kernels, weight, bits, inputs.usual_sizes)
            codes = rounded.to_bytes()
        else:
            codes = round_with_feedback(op.kernels, weight, bits, inputs)
            rounded = CodebookWeight(codes)
        for name, (outputs, _) in shapes.items():
            self.writer.add_matrix(name, codes.select(slice(first, first + outputs)))
            first += outputs
        return rounded

    def _bits_for(self, op: CustomOp, name: str) -> int:
        if self.bits == 4:
            return 5 if name.endswith(FIVE_BITS_IN_INT4) else 4
        layers_left = len(self.model.layers)
        is_last = layers_left < LAST_LAYERS * self.layer_count and isinstance(op, Linear)
        return 8 if is_last or name.endswith(EIGHT_BITS_IN_INT5) else 5

    def _copy_unquantized_tensors(self) -> None:
        in_layers = {part for layer in self.model.layers for part in layer.walk()}
        for layer in self.model.walk():
            is_quantized = layer in (self.model.embed_tokens, self.model.lm_head) or (
                isinstance(layer, Linear) and layer.may_be_quantized and layer in in_layers
            )
            for key in {p.key for p in layer.parameters if not (p.is_matrix and is_quantized)}:
                for name, shape in self.plan.shapes_of(layer, key).items():
                    self.writer.add(name, self.plan.source.tensor(name, *shape))
        self.plan.source.close()

    def _load_tables(self) -> None:
        """Unconverted. In bfloat16 or float32, they are read from the file as they are used."""
        tables = self.loader.read_tables(self.model)
        self.model.embed_tokens.load(tables[0])
        self.model.lm_head.load(tables[-1])

    def _round_tables(self) -> Weight:
        """Returns the head's. A tied table is stored once, as the embedding."""
        embedding, head = self.model.embed_tokens, self.model.lm_head
        squares = [x.square().mean(dim=0) for x in self.calibration.hidden_states(self.model)]
        del self.calibration
        sizes, is_tied = torch.stack(squares).mean(dim=0).sqrt(), embedding.weight is head.weight
        for layer in (embedding,) if is_tied else (embedding, head):
            weight = unquantized(layer.weight)
            table = round_head(head.kernels, weight, sizes if is_tied or layer is head else None)
            [name] = self.plan.shapes_of(layer)
            if not weight.sum().isfinite():
                raise StartError(f"{name} holds NaN or infinity: the weights may be damaged")
            self.writer.add_table(name, table)
        return table

    def _divergence(self, rounded_head: Weight) -> float:
        """It leaves out the embedding's rounding to 8 bits, which was not known at the start."""
        head, exact = self.model.lm_head, self.model.lm_head.weight
        head.load(rounded_head.as_head(head.kernels) if head.uses_kernel else rounded_head)
        streams = self.exact.hidden_states(self.model), self.rounded.hidden_states(self.model)
        divergences, counts = [], []
        for expected, actual in zip(*streams, strict=True):
            logits = exact.native_product(expected)
            logits = head.soft_cap(logits) if isinstance(head, CappedHead) else logits
            divergences.append(mean_divergence(logits, head(actual, 0)[0]))
            counts.append(len(actual))
        return fmean(divergences, counts)
