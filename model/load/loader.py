"""Gives a declared model its tensors and caches, and converts its weights to their format.

It works a layer at a time, so that no more than one is ever held unconverted.
"""

import torch
from torch import Tensor
from tqdm import tqdm

from corelm.model.layers import CausalLM
from corelm.model.load import quantizing
from corelm.model.load.memory import new_kv_cache
from corelm.model.load.plan import ModelPlan
from corelm.ops.formats.packed import PackedWeight, SketchedWeight
from corelm.ops.formats.plain import PlainWeight
from corelm.ops.layer import KVSpec, Layer, Parameter, StateSpec
from corelm.ops.linear import Linear
from corelm.ops.runtime.memory import untouched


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
    model.layers = model.distinct_layers()
    loader.load_outer_layers(model, vocab_size)
    for layer in model.layers:
        loader.load_decoder_layer(layer)
    return model


class Loader:
    def __init__(self, plan: ModelPlan) -> None:
        self.plan = plan
        prefixes = plan.family.tensor_prefixes
        self.prefix = next((p for p in prefixes if plan.checkpoint.has_prefix(p)), prefixes[-1])

    def load_decoder_layer(self, layer: Layer) -> None:
        self.bind(layer)
        if self.plan.weight_bits or self.plan.kv_dtype == torch.int8:
            quantizing.quantize_layer(layer, self.plan.config.hidden_size, self.plan.weight_bits)
        for op in layer.walk():
            if isinstance(op, Linear) and op.uses_kernel and isinstance(op.weight, PlainWeight):
                op.weight = PackedWeight(op.kernels, op.weight.tensor)

    def load_outer_layers(self, model: CausalLM, vocab_size: int | None = None) -> None:
        """All but the decoder layers. A tied model holds its table once, in the head's format."""
        embedding, head = model.embed_tokens, model.lm_head
        for child in model.children():
            if child not in (embedding, head, *model.layers):
                self.bind(child)
        table, head_table = self._read_tables(embedding, head, vocab_size)
        head.load(self._plain(head_table))
        if self.plan.weight_bits:
            quantizing.quantize_head(head, model.norm)
        elif head.uses_kernel:
            head.weight = SketchedWeight(head.kernels, head_table.to(self.plan.dtype))
        embedding.load(head.weight if table is None else PlainWeight(table))

    def bind(self, layer: Layer) -> None:
        """Loads it and all below it, with weights unconverted, and allocates their caches."""
        for part in layer.walk():
            keys = {parameter.key: parameter.is_matrix for parameter in part.parameters}
            tensors = {key: self._read_stacked(part, key) for key in keys}
            part.load(**{k: self._plain(t) if keys[k] else t for k, t in tensors.items()})
            spec, cache = part.cache_spec, self.plan.cache
            if isinstance(spec, KVSpec):
                part.cache = new_kv_cache(spec, cache.blocks, self.plan.kv_dtype)
            elif isinstance(spec, StateSpec):
                part.cache = untouched(torch.float32, cache.slots, *spec.shape, huge_pages=True)

    def name_of(self, layer: Layer, parameter: Parameter) -> str:
        path = f"{self.prefix}.{layer.path}"
        return parameter.name.format(self=path, parent=path.rpartition(".")[0])

    def _read_stacked(self, layer: Layer, key: str) -> Tensor:
        read = self.plan.checkpoint.read
        parts = [read(self.name_of(layer, p), *p.shape) for p in layer.parameters if p.key == key]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _read_tables(
        self, embedding: Layer, head: Layer, vocab_size: int | None
    ) -> tuple[Tensor | None, Tensor]:
        """The embedding's table, or None if it is the head's; and the head's."""
        layers, checkpoint = [embedding, head], self.plan.checkpoint
        if self.plan.config.tied_head:
            stored = [x for x in layers if self.name_of(x, x.parameters[0]) in checkpoint]
            layers = stored or layers
        tables = [self._read_stacked(layer, "weight")[:vocab_size] for layer in layers]
        # As in transformers, a stored head that differs from the table overrules the config.
        is_tied = len(tables) == 1 or torch.equal(*tables)
        return None if is_tied else tables[0].to(self.plan.dtype, copy=True), tables[-1]

    def _plain(self, matrix: Tensor) -> PlainWeight:
        plan = self.plan
        input_dtype = plan.dtype if plan.ops.multiplies_in_bfloat16 else torch.float32
        return PlainWeight(matrix.to(plan.dtype), input_dtype)
