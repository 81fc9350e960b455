"""Per-layer embeddings: each token has a vector for each layer, from one huge table."""

import torch
from torch import Tensor

from corelm.configs.ops import OpConfig
from corelm.ops.custom_op import CustomOp
from corelm.ops.formats.plain import PlainWeight
from corelm.ops.formats.weight import KernelWeight, Layout, Weight
from corelm.ops.gates import gelu


@CustomOp.register("mapped_embedding")
class MappedEmbedding(CustomOp):
    """Its table stays in the checkpoint's file, so only the rows that are read take memory."""

    def __init__(self, ops: OpConfig, vocab_size: int, width: int) -> None:
        super().__init__(ops.uncompiled())
        self.declare_matrix(vocab_size, width)

    def load(self, weight: Weight) -> None:
        self.weight = weight
        if self.uses_kernel and isinstance(weight, PlainWeight):
            sizes, layout = (weight.outputs, weight.inputs), Layout(rows="copy_rows")
            self.weight = KernelWeight(self.kernels, layout, *sizes, (weight.tensor,))
        elif self.uses_kernel:
            self.weight = weight.as_embedding(self.kernels)

    def forward_native(self, token_ids: Tensor) -> Tensor:
        return self.weight.rows(token_ids)

    def forward_cpu(self, token_ids: Tensor) -> Tensor:
        return self.weight.rows(token_ids)


@CustomOp.register("per_layer_gate")
class PerLayerGate(CustomOp):
    """gelu(gate) * inputs[:, layer], for inputs of [tokens, layers, width]."""

    def __init__(self, ops: OpConfig, layer: int) -> None:
        super().__init__(ops)
        self.index = torch.tensor([layer], dtype=torch.int32)  # as data, so layers share a graph

    def forward_native(self, gate: Tensor, inputs: Tensor) -> Tensor:
        return gelu(gate) * inputs.index_select(1, self.index)[:, 0]

    def forward_cpu(self, gate: Tensor, inputs: Tensor) -> Tensor:
        out = self.kernels.empty(gate.shape)
        self.kernels.per_layer_gate(out, gate, inputs, self.index)
        return out
