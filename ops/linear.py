"""The linear layer, and the exact format of its weight."""

from typing import Any

import torch
from torch import Tensor

from corelm.configs.ops import OpConfig
from corelm.ops.custom_op import CustomOp
from corelm.ops.formats.quantized import QuantizedWeight
from corelm.ops.formats.rounding import slices
from corelm.ops.runtime.memory import reserve


class ExactWeight:
    """For the kernel, in the layout of csrc/matmul/packed.h. For the native form, as it came."""

    def __init__(self, config: OpConfig, kernels: Any, weight: Tensor, is_packed: bool) -> None:
        self.kernels, self.is_packed = kernels, is_packed
        self.input_dtype = weight.dtype if config.multiplies_in_bfloat16 else torch.float32
        self.inputs = weight.shape[1]
        self.data = weight
        if is_packed:
            # The capacity depends on the shape alone. Its unused end takes no memory.
            self.data = reserve(kernels.packed_capacity(weight), huge_bytes=weight.nbytes * 3 // 4)
            kernels.pack_weight(self.data, weight.contiguous())

    def multiply(self, out: Tensor, x: Tensor, bias: Tensor) -> None:
        self.kernels.linear(out, x, self.data, bias)

    def native_product(self, x: Tensor) -> Tensor:
        x = x.to(self.input_dtype).float()
        return torch.cat([x @ rows.float().T for rows in slices(self.data)], dim=1)

    def rows(self, ids: Tensor) -> Tensor:
        if not self.is_packed:
            return self.data[ids].float()
        rows = torch.empty(len(ids), self.inputs)
        self.kernels.unpack_rows(rows, self.data, ids)
        return rows


@CustomOp.register("linear")
class Linear(CustomOp):
    """x @ weight.T + bias, for a bfloat16 or float32 weight [outputs, inputs].

    With `bits`, the weight is quantized, guided by the typical size of each input if that is known.
    """

    kernel_in_both_modes = True

    def __init__(
        self,
        config: OpConfig,
        weight: Tensor,
        bias: Tensor | None = None,
        bits: int | None = None,
        input_sizes: Tensor | None = None,
    ) -> None:
        super().__init__(config)
        self.outputs = len(weight)
        self.weight = (
            QuantizedWeight(self.kernels, weight, bits, input_sizes)
            if bits
            else ExactWeight(config, self.kernels, weight, self.uses_kernel)
        )
        self.bias = torch.empty(0) if bias is None else bias.to(torch.float32, copy=True)

    def forward_native(self, x: Tensor) -> Tensor:  # [tokens, inputs] -> [tokens, outputs]
        out = self.weight.native_product(x)
        return out + self.bias if len(self.bias) else out

    def forward_cpu(self, x: Tensor) -> Tensor:
        out = self.kernels.empty(x.shape[0], self.outputs)
        self.weight.multiply(out, x, self.bias)
        return out
