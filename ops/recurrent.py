"""Ops that carry a state of fixed size from token to token, in place of a KV cache."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import softplus

from corelm.configs.ops import OpConfig
from corelm.ops.activation import silu
from corelm.ops.custom_op import CustomOp
from corelm.ops.layer import StateSpec, owned_float32
from corelm.ops.layout import BatchLayout

Step = Callable[[int, Tensor], tuple[Tensor, Tensor]]  # row, state -> result, new state


class Recurrence(CustomOp):
    """`cache` holds this layer's states, one in each slot. A state is zero before position 0.

    In one call, no slot may be written for one sequence and used by another.
    """

    kernel_in_both_modes = True
    cache: Tensor

    @staticmethod
    def _places(layout: BatchLayout) -> tuple[Tensor, ...]:
        """What a kernel needs to know of the batch."""
        return layout.positions, layout.starts, layout.slots, layout.snapshots

    def _scan(self, out: Tensor, layout: BatchLayout, step: Step) -> Tensor:
        for index, rows in layout.sequences():
            source, target = layout.slots[index].tolist()
            state = self.cache[source]
            state = state if layout.positions[rows.start] else torch.zeros_like(state)
            for row, snapshot in enumerate(layout.snapshots[rows].tolist(), rows.start):
                out[row], state = step(row, state)
                if snapshot >= 0:
                    self.cache[snapshot] = state
            self.cache[target] = state
        return out


@CustomOp.register("causal_conv1d")
class CausalConv1d(Recurrence):
    """Each channel's convolution with its last inputs, and SiLU of that if it `activates`."""

    def __init__(
        self, ops: OpConfig, channels: int, taps: int, bias: bool = False, activates: bool = True
    ) -> None:
        super().__init__(ops)
        self.declare("weight", channels, 1, taps)
        if bias:
            self.declare("bias", channels)
        self.activates = activates
        self.cache_spec = StateSpec((taps - 1, channels))

    def load(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.weight = owned_float32(weight[:, 0].T).contiguous()  # [taps, channels]
        self.bias = torch.zeros(len(weight)) if bias is None else owned_float32(bias)

    def forward_native(self, x: Tensor, layout: BatchLayout) -> Tensor:  # [tokens, channels]
        def step(row: int, state: Tensor) -> tuple[Tensor, Tensor]:
            window = torch.cat([state, x[row, None]])
            total = (window * self.weight).sum(dim=0) + self.bias
            return silu(total) if self.activates else total, window[1:]

        return self._scan(x.new_empty(x.shape), layout, step)

    def forward_cpu(self, x: Tensor, layout: BatchLayout) -> Tensor:
        out = self.kernels.empty(x.shape)
        rule = self.weight, self.bias, self.activates
        self.kernels.causal_conv1d(out, self.cache, x, *rule, *self._places(layout))
        return out


@CustomOp.register("gated_delta_rule")
class GatedDeltaRule(Recurrence):
    """Each value head keeps a matrix that fades, is corrected to map key to value, and is queried.

    Query and key are [tokens, key_heads, key_size]. Value and the result are [tokens, heads,
    value_size]. Per head, `a` sets the fading and `b` the correction. Each form arranges a
    state's bytes in its own way.
    """

    def __init__(self, ops: OpConfig, heads: int, key_size: int, value_size: int) -> None:
        super().__init__(ops)
        self.declare("a_log", heads, name="{parent}.A_log")
        self.declare("dt_bias", heads, name="{parent}.dt_bias")
        padded = math.ceil(value_size / 32) * 32  # the kernel takes 32 at a time
        self.cache_spec = StateSpec((heads, key_size, padded))

    def load(self, a_log: Tensor, dt_bias: Tensor) -> None:
        self.rates = -a_log.float().exp()
        self.dt_bias = owned_float32(dt_bias)

    def forward_native(
        self, query: Tensor, key: Tensor, value: Tensor, a: Tensor, b: Tensor, layout: BatchLayout
    ) -> Tensor:
        def unit(x: Tensor) -> Tensor:  # -> [tokens, heads, key_size, 1]
            x = x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + 1e-6)
            return x.repeat_interleave(value.shape[1] // x.shape[1], dim=1)[..., None]

        query, key = unit(query) * key.shape[2] ** -0.5, unit(key)
        decay = (self.rates * softplus(a + self.dt_bias)).exp()[..., None, None]
        beta = b.sigmoid()[..., None]

        def step(row: int, state: Tensor) -> tuple[Tensor, Tensor]:
            state = state * decay[row]
            matrix = state[..., : value.shape[2]]  # a view, without the padding
            recalled = (matrix * key[row]).sum(dim=1)
            correction = beta[row] * (value[row] - recalled)  # [heads, value_size]
            matrix += key[row] * correction.unsqueeze(1)
            return (matrix * query[row]).sum(dim=1), state

        return self._scan(value.new_empty(value.shape), layout, step)

    def forward_cpu(
        self, query: Tensor, key: Tensor, value: Tensor, a: Tensor, b: Tensor, layout: BatchLayout
    ) -> Tensor:
        out, inputs = self.kernels.empty(value.shape), (query, key, value, a, b)
        self.kernels.gated_delta_rule(
            out, self.cache, *inputs, self.rates, self.dt_bias, *self._places(layout)
        )
        return out
