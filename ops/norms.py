"""Root-mean-square norms over the last axis, in float32."""

import torch
from torch import Tensor

from corelm.configs.ops import OpConfig
from corelm.ops.activation import silu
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


@CustomOp.register("gemma_rms_norm")
class GemmaRMSNorm(RMSNorm):
    """RMSNorm for checkpoints that store the weight minus one."""

    def load(self, weight: Tensor) -> None:
        self.weight = 1 + weight.float()


@CustomOp.register("rms_norm_gated")
class RMSNormGated(CustomOp):
    """RMSNorm over each `group_size` features, times silu(gate) before or after the norm."""

    weight: Tensor

    def __init__(
        self,
        ops: OpConfig,
        width: int,
        eps: float,
        group_size: int | None = None,
        norm_before_gate: bool = False,
    ) -> None:
        super().__init__(ops)
        self.declare("weight", width)
        self.eps = eps
        self.group_size = group_size or width
        self.norm_before_gate = norm_before_gate

    def forward_native(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        if gate is not None and not self.norm_before_gate:
            x = x * silu(gate)
        groups = x.unflatten(-1, (x.shape[-1] // self.group_size, self.group_size))
        x = normalize(groups, self.eps).flatten(-2) * self.weight
        return x * silu(gate) if gate is not None and self.norm_before_gate else x

    def forward_cpu(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        out, gate = self.kernels.empty(x.shape), torch.empty(0) if gate is None else gate
        self.kernels.rms_norm_gated(
            out, x, gate, self.weight, self.eps, self.group_size, self.norm_before_gate
        )
        return out
