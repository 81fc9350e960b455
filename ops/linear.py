"""Linear layers. The loader chooses the format of their weights."""

import torch
from torch import Tensor

from corelm.configs.ops import OpConfig
from corelm.ops.custom_op import CustomOp
from corelm.ops.formats.weight import Weight
from corelm.ops.layer import owned_float32


@CustomOp.register("linear")
class Linear(CustomOp):
    """x @ weight.T + bias, from [tokens, inputs] to [tokens, outputs]."""

    kernel_in_both_modes = True
    may_be_quantized = True

    def __init__(self, ops: OpConfig, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(ops)
        self.inputs, self.outputs = inputs, outputs
        self._declare_projection("{self}", outputs, bias)

    def load(self, weight: Weight, bias: Tensor | None = None) -> None:
        self.weight = weight
        self.bias = torch.empty(0) if bias is None else owned_float32(bias)

    def forward_native(self, x: Tensor) -> Tensor:
        out = self.weight.native_product(x)
        return out + self.bias if len(self.bias) else out

    def forward_cpu(self, x: Tensor) -> Tensor:
        out = self.kernels.empty(x.shape[0], self.outputs)
        self.weight.multiply(out, x, self.bias)
        return out

    def _declare_projection(self, name: str, outputs: int, bias: bool) -> None:
        self.declare_matrix(outputs, self.inputs, name=f"{name}.weight")
        if bias:
            self.declare("bias", outputs, name=f"{name}.bias")


class FusedLinear(Linear):
    """Several projections of one input as one product, with their outputs side by side.

    Each keyword is a projection's name in the checkpoint, and its number of outputs.
    """

    def __init__(self, ops: OpConfig, inputs: int, bias: bool = False, **outputs: int) -> None:
        CustomOp.__init__(self, ops)
        self.inputs, self.outputs = inputs, sum(outputs.values())
        self.widths = tuple(outputs.values())
        for name, width in outputs.items():
            self._declare_projection(f"{{parent}}.{name}", width, bias)

    def split(self, x: Tensor) -> tuple[Tensor, ...]:
        """Each projection's result, as a strided view."""
        return tuple(self(x).split_with_sizes(self.widths, 1))

    def heads(self, x: Tensor, head_size: int) -> tuple[Tensor, ...]:
        """The same, each as [tokens, heads, head_size]."""
        heads = self(x).view(-1, self.outputs // head_size, head_size)
        return tuple(heads.split_with_sizes([width // head_size for width in self.widths], 1))
