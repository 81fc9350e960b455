"""Activations."""

from torch import Tensor

from corelm.ops.custom_op import CustomOp


def silu(x: Tensor) -> Tensor:
    """torch's own SiLU rounds the end of each thread's share differently from the rest."""
    return x / (1 + (-x).exp())


@CustomOp.register("silu_and_mul")
class SiluAndMul(CustomOp):
    """silu(gate) * up, for gate and up packed side by side."""

    def forward_native(self, x: Tensor) -> Tensor:  # [tokens, 2 * width] -> [tokens, width]
        gate, up = x.chunk(2, dim=-1)
        return silu(gate) * up

    def forward_cpu(self, x: Tensor) -> Tensor:
        out = self.kernels.empty(x.shape[0], x.shape[1] // 2)
        self.kernels.silu_and_mul(out, x)
        return out
