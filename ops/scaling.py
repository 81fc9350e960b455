"""Layers for families that multiply by a constant, or store a norm's weight in another way."""

import torch
from torch import Tensor

from corelm.configs.ops import OpConfig
from corelm.ops.custom_op import CustomOp
from corelm.ops.elementwise import Multiply
from corelm.ops.layer import Layer
from corelm.ops.norms import RMSNorm
from corelm.ops.vocabulary import Embedding


@CustomOp.register("scale")
class Scale(CustomOp):
    def __init__(self, ops: OpConfig, factor: float) -> None:
        super().__init__(ops)
        self.factor = float(factor)

    def forward_native(self, x: Tensor) -> Tensor:
        return x * self.factor

    def forward_cpu(self, x: Tensor) -> Tensor:
        out = self.kernels.empty(x.shape)
        self.kernels.scale(out, x, self.factor)
        return out


class ScaledEmbedding(Embedding):
    def __init__(self, ops: OpConfig, vocab_size: int, hidden_size: int, factor: float) -> None:
        super().__init__(vocab_size, hidden_size)
        self.scale = Scale(ops.uncompiled(), factor)

    def forward(self, token_ids: Tensor) -> Tensor:
        return self.scale(super().forward(token_ids))


class ScaledRMSNorm(RMSNorm):
    def __init__(self, ops: OpConfig, width: int, eps: float, factor: float) -> None:
        super().__init__(ops, width, eps)
        self.factor = factor

    def load(self, weight: Tensor) -> None:
        self.weight = weight.float() * self.factor


@CustomOp.register("gemma_rms_norm")
class GemmaRMSNorm(RMSNorm):
    """RMSNorm for checkpoints that store the weight minus one."""

    def load(self, weight: Tensor) -> None:
        self.weight = 1 + weight.float()


class UnitRMSNorm(RMSNorm):
    """It has no weight."""

    def __init__(self, ops: OpConfig, width: int, eps: float) -> None:
        super().__init__(ops, width, eps)
        self.parameters, self.weight = (), torch.ones(width)


class LearnedScale(Layer):
    """Multiplies by one number from the checkpoint."""

    def __init__(self, ops: OpConfig, width: int, name: str) -> None:
        self.declare("factor", 1, name=name)
        self.multiply, self.width = Multiply(ops), width

    def load(self, factor: Tensor) -> None:
        self.factors = factor.float().repeat(self.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x, self.factors.expand(x.shape))
