"""Gates and activations that Qwen3 does not have."""

import torch
from torch import Tensor

from corelm.configs.ops import OpConfig
from corelm.ops.activation import SiluAndMul, silu
from corelm.ops.custom_op import CustomOp
from corelm.ops.norms import normalize


def gelu(x: Tensor) -> Tensor:
    """With the usual approximation by tanh."""
    return x / (1 + (-1.5957691216 * (x + 0.044715 * x * x * x)).exp())


@CustomOp.register("gelu_and_mul")
class GeluAndMul(SiluAndMul):
    """gelu(gate) * up."""

    def forward_native(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return gelu(gate) * up

    def forward_cpu(self, x: Tensor) -> Tensor:
        out = self.kernels.empty(x.shape[0], x.shape[1] // 2)
        self.kernels.gelu_and_mul(out, x)
        return out


@CustomOp.register("sigmoid_and_mul")
class SigmoidAndMul(CustomOp):
    """x * sigmoid(gate)."""

    def forward_native(self, x: Tensor, gate: Tensor) -> Tensor:
        return x / (1 + (-gate).exp())

    def forward_cpu(self, x: Tensor, gate: Tensor) -> Tensor:
        out = self.kernels.empty(x.shape)
        self.kernels.sigmoid_and_mul(out, x, gate)
        return out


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
