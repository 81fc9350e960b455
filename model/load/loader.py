"""Gives a declared model its tensors and caches. Each matrix is read, rounded if that was asked
for, and laid out for its kernel.

It works a layer or an expert at a time, so that no more than one is ever held unconverted.
"""

from collections.abc import Hashable, Iterator

import torch
from tqdm import tqdm

from corelm.model.layers import CausalLM
from corelm.model.load.experts import load_experts, matrix_names
from corelm.model.load.memory import allocate_cache
from corelm.model.load.plan import ModelPlan
from corelm.model.load.quantizing import Quantizer
from corelm.model.sources.base import Matrix
from corelm.ops.experts import Experts
from corelm.ops.formats.weight import Weight
from corelm.ops.layer import KVSpec, Layer
from corelm.ops.linear import Linear
from corelm.ops.runtime.memory import release_freed_memory


def load_model(plan: ModelPlan, model: CausalLM | None = None) -> CausalLM:
    """A tensor that is missing, misshapen or left over is an error."""
    model, loader = model or plan.declare(), Loader(plan)
    loader.load_outer_layers(model)
    action = "Quantizing" if plan.quantization else "Loading"
    for layer in tqdm(model.layers, action, leave=False, disable=None):
        loader.load_decoder_layer(layer)
        release_freed_memory()  # else the heap keeps a hole for each matrix that was converted
    plan.source.refuse_leftovers()
    return model


def load_sample(plan: ModelPlan, vocab_size: int) -> CausalLM:
    """For checks: a layer of each structure, any layer that is the first to give an op another
    format, and the start of the vocabulary."""
    model, loader = plan.declare(), Loader(plan)
    firsts = {kind: layer for layer in model.layers[::-1] for kind in _formats(plan, layer)}
    wanted = {*model.distinct_layers(), *firsts.values()}
    model.layers = [layer for layer in model.layers if layer in wanted]
    loader.load_outer_layers(model, vocab_size)
    for layer in model.layers:
        loader.load_decoder_layer(layer)
    return model


def _formats(plan: ModelPlan, layer: Layer) -> Iterator[tuple[type, Hashable]]:
    for op in layer.walk():
        names = matrix_names(plan, op) if isinstance(op, Experts) else plan.shapes_of(op)
        yield from ((type(op), plan.source.format_of(name)) for name in names)


class Loader:
    def __init__(self, plan: ModelPlan) -> None:
        self.plan, self.source = plan, plan.source
        self.quantizer = Quantizer(plan.quantization, plan.config.hidden_size)

    def load_decoder_layer(self, layer: Layer) -> None:
        self.bind(layer)
        if self.plan.quantization or self.plan.kv_dtype == torch.int8:
            self.quantizer.observe(layer)
        self.prepare(layer)

    def load_outer_layers(self, model: CausalLM, vocab_size: int | None = None) -> None:
        """All but the decoder layers. A tied model holds its table once, in the head's format."""
        for layer in model.other_outer_layers():
            self.bind(layer)
            self.prepare(layer)
        head, (*embedding, table) = model.lm_head, self.read_tables(model, vocab_size)
        table = self.quantizer.round_head(head, table, model.norm)
        head.load(table.as_head(head.kernels) if head.uses_kernel else table)
        if embedding and head.uses_kernel:
            embedding = [embedding[0].as_embedding(head.kernels)]
        model.embed_tokens.load(embedding[0] if embedding else head.weight)

    def bind(self, layer: Layer) -> None:
        """Loads it and all below it as the source has them, but for experts."""
        for part in layer.walk():
            keys = {parameter.key: parameter.is_matrix for parameter in part.parameters}
            part.load(**{key: self._read(part, key, is_matrix) for key, is_matrix in keys.items()})
            allocate_cache(part, self.plan.cache, self.plan.kv_dtype)
        self.source.close()

    def prepare(self, layer: Layer) -> None:
        """Gives a bound layer's matrices their final form."""
        for op in layer.walk():
            if isinstance(op, Linear):
                [op.weight] = self.convert(op, [op.weight])
            elif isinstance(op, Experts):
                load_experts(self.plan, op, self.convert)
            elif isinstance(op.cache_spec, KVSpec):
                self.source.calibrate(self.plan.parent_of(op), op.cache)

    def convert(self, op: Linear | Experts, weights: list[Weight]) -> list[Weight]:
        weights = self.quantizer.round(op, weights)
        return [weight.for_kernels(op.kernels) if op.uses_kernel else weight for weight in weights]

    def read_tables(self, model: CausalLM, vocab_size: int | None = None) -> list[Weight]:
        """The embedding's and the head's, or just one if they are tied."""
        plan = self.plan
        shapes = plan.shapes_of(model.embed_tokens) | plan.shapes_of(model.lm_head)
        tables = self.source.tables(shapes, plan.config.tied_head or not plan.has_head, vocab_size)
        return [*map(plan.as_weight, tables)]

    def _read(self, layer: Layer, key: str, is_matrix: bool) -> Matrix:
        shapes = self.plan.shapes_of(layer, key)
        if is_matrix:
            return self.plan.as_weight(self.source.matrix(shapes, self.plan.kernels))
        return self.source.stack(shapes)
