"""Sums and products of two tensors of one shape. In torch they could not be replayed."""

from torch import Tensor

from corelm.configs.ops import OpConfig
from corelm.ops.custom_op import CustomOp


@CustomOp.register("add")
class Add(CustomOp):
    """x + y * factor."""

    def __init__(self, ops: OpConfig, factor: float = 1) -> None:
        super().__init__(ops)
        self.factor = float(factor)

    def forward_native(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y * self.factor

    def forward_cpu(self, x: Tensor, y: Tensor) -> Tensor:
        out = self.kernels.empty(x.shape)
        self.kernels.add_scaled(out, x, y, self.factor)
        return out


@CustomOp.register("multiply")
class Multiply(CustomOp):
    def forward_native(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def forward_cpu(self, x: Tensor, y: Tensor) -> Tensor:
        out = self.kernels.empty(x.shape)
        self.kernels.multiply(out, x, y)
        return out
