"""Gives a declared model its tensors and caches, and converts its weights to their format.

It works a layer at a time, so that no more than one is ever held unconverted.
"""

import torch
from torch import Tensor
from tqdm import tqdm

from corelm.model.layers import CausalLM
from corelm.model.load import quantizing, stored
from corelm.model.load.experts import load_experts
from corelm.model.load.memory import new_kv_cache
from corelm.model.load.plan import ModelPlan
from corelm.ops.formats.kv_cache import KVCache
from corelm.ops.formats.packed import PackedWeight, SketchedWeight
from corelm.ops.formats.plain import PlainWeight, Weight
from corelm.ops.formats.quantized import QuantizedWeight
from corelm.ops.formats.table import as_embedding
from corelm.ops.layer import KVSpec, Layer, StateSpec
from corelm.ops.linear import Linear
from corelm.ops.runtime.memory import untouched
from corelm.ops.vocabulary import VocabHead


def load_model(plan: ModelPlan) -> CausalLM:
    """A tensor that is missing, misshapen or left over is an error."""
    model, loader = plan.declare(), Loader(plan)
    loader.load_outer_layers(model)
    action = "Quantizing" if plan.weight_bits else "Loading"
    for layer in tqdm(model.layers, action, leave=False, disable=None):
        loader.load_decoder_layer(layer)
    plan.checkpoint.refuse_leftovers()
    return model


def load_sample(plan: ModelPlan, vocab_size: int) -> CausalLM:
    """For checks: one layer of each structure, and the start of the vocabulary."""
    model, loader = plan.declare(), Loader(plan)
    model.layers = model.distinct_layers(loader.is_stored_as_bytes)
    loader.load_outer_layers(model, vocab_size)
    for layer in model.layers:
        loader.load_decoder_layer(layer)
    return model


class Loader:
    def __init__(self, plan: ModelPlan) -> None:
        self.plan, self.prefix = plan, plan.prefix

    def load_decoder_layer(self, layer: Layer) -> None:
        plan, input_sizes = self.plan, {}
        self.bind(layer)
        if not plan.is_prequantized and (plan.weight_bits or plan.kv_dtype == torch.int8):
            input_sizes = quantizing.quantize_layer(
                layer, plan.config.hidden_size, plan.weight_bits
            )
        self.prepare_kernels(layer)
        load_experts(plan, layer, input_sizes)

    def load_outer_layers(self, model: CausalLM, vocab_size: int | None = None) -> None:
        """All but the decoder layers. A tied model holds its table once, in the head's format."""
        for layer in self.other_outer_layers(model):
            self.bind(layer)
            self.prepare_kernels(layer)
        *table, head_table = self.read_tables(model, vocab_size)
        model.lm_head.load(head_table)
        if self.plan.weight_bits and not self.plan.is_prequantized:
            quantizing.quantize_head(model.lm_head, model.norm)
        quantizing.choose_rescoring(model.lm_head, self.plan.weight_bits)
        self.prepare_kernels(model.lm_head)
        head = model.lm_head
        kernels = head.kernels if head.uses_kernel else None
        model.embed_tokens.load(as_embedding(table[0], kernels) if table else head.weight)

    def bind(self, layer: Layer) -> None:
        """Loads it and all below it, with weights unconverted, and allocates their caches."""
        plan = self.plan
        for part in layer.walk():
            keys = {parameter.key: parameter.is_matrix for parameter in part.parameters}
            part.load(**{key: self._read(part, key, is_matrix) for key, is_matrix in keys.items()})
            if isinstance(spec := part.cache_spec, StateSpec):
                part.cache = untouched(
                    torch.float32, plan.cache.slots, *spec.shape, huge_pages=True
                )
            elif isinstance(spec, KVSpec):
                pages = plan.cache.pages if spec.window else None
                blocks, table = pages or (plan.cache.blocks, KVCache.pages)
                part.cache = new_kv_cache(spec, blocks, plan.kv_dtype)
                part.cache.pages = table
                if plan.is_prequantized:
                    stored.load_kv_balance(plan.checkpoint, self.parent_of(part), part.cache, spec)
        plan.checkpoint.close()

    @staticmethod
    def prepare_kernels(layer: Layer) -> None:
        """Converts the weights of the ops that run in C++ to their kernels' layouts."""
        for op in layer.walk():
            if isinstance(op, Linear | VocabHead) and op.uses_kernel:
                if isinstance(op.weight, PlainWeight):
                    packed = PackedWeight if isinstance(op, Linear) else SketchedWeight
                    op.weight = packed(op.kernels, op.weight.tensor)
                op.weight = op.weight.for_kernels(op.kernels)

    @staticmethod
    def other_outer_layers(model: CausalLM) -> list[Layer]:
        known = model.embed_tokens, model.lm_head, *model.layers
        return [child for child in model.children() if child not in known]

    def read_tables(self, model: CausalLM, vocab_size: int | None = None) -> list[Weight]:
        """The embedding's and the head's, or just one if they are tied."""
        checkpoint = self.plan.checkpoint
        shapes = self.shapes_of(model.embed_tokens, "weight") | self.shapes_of(
            model.lm_head, "weight"
        )
        if self.plan.is_prequantized:
            return stored.read_tables(checkpoint, shapes, vocab_size)
        if self.plan.config.tied_head or not self.plan.has_head:
            shapes = {name: shape for name, shape in shapes.items() if name in checkpoint} or shapes
        tables = []
        for name, shape in shapes.items():
            tables.append(checkpoint.read(name, *shape)[:vocab_size])
            checkpoint.close()
        # As in transformers, a stored head that differs from the table overrules the config.
        is_tied = len(tables) == 1 or torch.equal(*tables)
        return [self.plan.plain(table) for table in (tables[-1:] if is_tied else tables)]

    def shapes_of(self, layer: Layer, key: str) -> dict[str, tuple[int, ...]]:
        """The checkpoint's tensors that make up one of the layer's, by name."""
        paths = {"self": self.prefix + layer.path, "parent": self.parent_of(layer)}
        paths["outside"] = "language_model." if self.prefix == "language_model.model." else ""
        return {p.name.format(**paths): p.shape for p in layer.parameters if p.key == key}

    def is_stored_as_bytes(self, layer: Layer) -> bool:
        names = self.shapes_of(layer, "weight")
        return any(stored.has_bytes(self.plan.checkpoint, name) for name in names)

    def parent_of(self, layer: Layer) -> str:
        return (self.prefix + layer.path).rpartition(".")[0]

    def _read(self, layer: Layer, key: str, is_matrix: bool) -> Tensor | Weight:
        checkpoint, shapes = self.plan.checkpoint, self.shapes_of(layer, key)
        if self.plan.is_prequantized and stored.has_matrix(checkpoint, next(iter(shapes))):
            return stored.read_matrix(checkpoint, shapes)
        if isinstance(layer, Linear) and is_matrix and self.is_stored_as_bytes(layer):
            return QuantizedWeight.from_bytes(layer.kernels, stored.read_bytes(checkpoint, shapes))
        parts = [checkpoint.read(name, *shape) for name, shape in shapes.items()]
        tensor = torch.cat(parts) if len(parts) > 1 else parts[0]
        return self.plan.plain(tensor) if is_matrix else tensor
