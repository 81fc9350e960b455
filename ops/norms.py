"""Root-mean-square norms over the last axis, in float32."""

import torch
from torch import Tensor

from corelm.configs.ops import OpConfig
from corelm.ops.custom_op import CustomOp

Normed = Tensor | tuple[Tensor, Tensor]


def normalize(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps)


@CustomOp.register("rms_norm")
class RMSNorm(CustomOp):
    """norm(x) * weight. With a residual: the norm of x + residual, and that sum."""

    weight: Tensor

    def __init__(self, ops: OpConfig, width: int, eps: float) -> None:
        super().__init__(ops)
        self.declare("weight", width)
        self.eps = eps

    def forward_native(self, x: Tensor, residual: Tensor | None = None) -> Normed:
        if residual is None:
            return normalize(x, self.eps) * self.weight
        total = x + residual
        return normalize(total, self.eps) * self.weight, total

    def forward_cpu(self, x: Tensor, residual: Tensor | None = None) -> Normed:
        out = self.kernels.empty(x.shape)
        if residual is None:
            self.kernels.rms_norm(out, x, self.weight, self.eps)
            return out
        total = self.kernels.empty(x.shape)
        self.kernels.add_rms_norm(out, total, x, residual, self.weight, self.eps)
        return out, total
