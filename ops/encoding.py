"""The ops that encoders need beside those of decoders."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from corelm.configs.ops import OpConfig
from corelm.ops.activation import silu
from corelm.ops.custom_op import CustomOp
from corelm.ops.gates import gelu
from corelm.ops.layer import owned_float32
from corelm.ops.layout import BatchLayout
from corelm.ops.norms import Normed, normalize

ABSENT = torch.empty(0)
# In the order of csrc/pointwise/activation.cpp.
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": lambda x: x * torch.erfc(x * -(0.5**0.5)) / 2,
    "gelu_pytorch_tanh": gelu,
    "relu": torch.relu,
    "silu": silu,
    "tanh": torch.tanh,
}


@CustomOp.register("activation")
class Activation(CustomOp):
    """One of FUNCTIONS. If it `is_gated`: that of the first half of x, times the second half."""

    def __init__(self, ops: OpConfig, function: str = "gelu", is_gated: bool = False) -> None:
        super().__init__(ops)
        self.function, self.is_gated = function, is_gated
        self._kind = [*FUNCTIONS].index(function)

    def forward_native(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1) if self.is_gated else (x, 1)
        return FUNCTIONS[self.function](gate) * up

    def forward_cpu(self, x: Tensor) -> Tensor:
        out = self.kernels.empty(x.shape[0], x.shape[1] // (1 + self.is_gated))
        self.kernels.activation(out, x, self._kind)
        return out


@CustomOp.register("layer_norm")
class LayerNorm(CustomOp):
    """The norm of x, or of x + residual. If it `returns_sum`, that sum follows, as in RMSNorm."""

    def __init__(
        self, ops: OpConfig, width: int, eps: float, bias: bool = True, returns_sum: bool = False
    ) -> None:
        super().__init__(ops)
        self.declare("weight", width)
        if bias:
            self.declare("bias", width)
        self.eps, self.returns_sum = eps, returns_sum

    def load(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.weight = owned_float32(weight)
        self.bias = torch.zeros(len(weight)) if bias is None else owned_float32(bias)

    def forward_native(self, x: Tensor, residual: Tensor = ABSENT) -> Normed:
        total = x if residual is ABSENT else x + residual
        centred = total - total.mean(dim=-1, keepdim=True)
        normed = normalize(centred, self.eps) * self.weight + self.bias
        return (normed, total) if self.returns_sum else normed

    def forward_cpu(self, x: Tensor, residual: Tensor = ABSENT) -> Normed:
        out = self.kernels.empty(x.shape)
        total = self.kernels.empty(x.shape) if self.returns_sum else ABSENT
        self.kernels.layer_norm(out, total, x, residual, self.weight, self.bias, self.eps)
        return (out, total) if self.returns_sum else out


@CustomOp.register("bidirectional_attention")
class BidirectionalAttention(CustomOp):
    """Each token attends to its own text: to all of it, or up to `window` tokens to either side.

    Query, key and value are [tokens, heads, head_size]; the result is [tokens, heads * head_size].
    """

    kernel_in_both_modes = True
    # Added to scores: [heads, 2 * reach + 1], by the query's position less the key's, clamped.
    bias = ABSENT
    in_bfloat16 = False  # the loader sets it if the weights are no finer

    def __init__(self, ops: OpConfig, scale: float, window: int = 0) -> None:
        super().__init__(ops)
        self.scale, self.window = scale, window
        self._has_bfloat16 = ops.isa == "avx512_bf16"

    @property
    def rounds(self) -> bool:
        return self.in_bfloat16 and self._has_bfloat16

    @property
    def tolerance(self) -> float:
        """The kernel also rounds the softmax's weights."""
        return 1e-2 if self.rounds else super().tolerance

    def forward_native(
        self, query: Tensor, key: Tensor, value: Tensor, layout: BatchLayout
    ) -> Tensor:
        parts = [x.bfloat16().float() if self.rounds else x for x in (query, key, value)]
        out = query.new_empty(query.shape)
        for _, rows in layout.sequences():
            out[rows] = self._attend(*(part[rows] for part in parts))
        return out.flatten(1)

    def forward_cpu(self, query: Tensor, key: Tensor, value: Tensor, layout: BatchLayout) -> Tensor:
        out = self.kernels.empty(query.shape[0], query.shape[1] * query.shape[2])
        options = self.bias, self.scale, self.window, self.rounds
        self.kernels.bidirectional_attention(out, query, key, value, layout.starts, *options)
        return out

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = torch.einsum("thd,phd->htp", query, key) * self.scale
        distances = torch.arange(len(query))[:, None] - torch.arange(len(query))
        if self.bias is not ABSENT:
            reach = self.bias.shape[1] // 2
            scores += self.bias[:, distances.clamp(-reach, reach) + reach]
        if self.window:
            scores.masked_fill_(distances.abs() > self.window, -math.inf)
        return torch.einsum("htp,phd->thd", scores.softmax(dim=-1), value)
