"""Ops that carry a state of fixed size from token to token, in place of a KV cache."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import softplus

from corelm.configs.ops import OpConfig
from corelm.ops.activation import silu
from corelm.ops.custom_op import CustomOp
from corelm.ops.layout import BatchLayout
from corelm.ops.runtime.memory import untouched

Step = Callable[[int, Tensor], tuple[Tensor, Tensor]]  # row, state -> result, new state


class Recurrence(CustomOp):
    """Owns one layer's states, in float32. A sequence's state is zero before position 0.

    In one call, no slot may be written for one sequence and used by another.
    """

    kernel_in_both_modes = True
    has_memory = True

    def __init__(self, config: OpConfig, slots: int, *shape: int) -> None:
        super().__init__(config)
        self.states = untouched(torch.float32, slots, *shape, huge_pages=True)

    def _scan(self, out: Tensor, layout: BatchLayout, step: Step) -> Tensor:
        for index, rows in layout.sequences():
            source, target = layout.slots[index].tolist()
            state = self.states[source]
            state = state if layout.positions[rows.start] else torch.zeros_like(state)
            for row, snapshot in enumerate(layout.snapshots[rows].tolist(), rows.start):
                out[row], state = step(row, state)
                if snapshot >= 0:
                    self.states[snapshot] = state
            self.states[target] = state
        return out


@CustomOp.register("causal_conv1d")
class CausalConv1d(Recurrence):
    """SiLU of each channel's convolution with its last inputs. `weight` is [channels, taps]."""

    def __init__(self, config: OpConfig, weight: Tensor, slots: int) -> None:
        super().__init__(config, slots, *self.state_shape(*weight.shape))
        self.weight = weight.T.to(torch.float32, copy=True).contiguous()

    @staticmethod
    def state_shape(channels: int, taps: int) -> tuple[int, ...]:
        return taps - 1, channels

    def forward_native(self, x: Tensor, layout: BatchLayout) -> Tensor:  # [tokens, channels]
        def step(row: int, state: Tensor) -> tuple[Tensor, Tensor]:
            window = torch.cat([state, x[row, None]])
            return silu((window * self.weight).sum(dim=0)), window[1:]

        return self._scan(x.new_empty(x.shape), layout, step)

    def forward_cpu(self, x: Tensor, layout: BatchLayout) -> Tensor:
        out = self.kernels.empty(x.shape)
        self.kernels.causal_conv1d(out, self.states, x, self.weight, *layout[:2], *layout[3:])
        return out


@CustomOp.register("gated_delta_rule")
class GatedDeltaRule(Recurrence):
    """Each value head keeps a matrix that fades, is corrected to map key to value, and is queried.

    Query and key are [tokens, key_heads, key_size]. Value and the result are [tokens, heads,
    value_size]. Per head, `a` sets the fading and `b` the correction. Each form arranges a
    state's bytes in its own way.
    """

    def __init__(
        self,
        config: OpConfig,
        a_log: Tensor,
        dt_bias: Tensor,
        key_size: int,
        value_size: int,
        slots: int,
    ) -> None:
        super().__init__(config, slots, *self.state_shape(len(a_log), key_size, value_size))
        self.rates = -a_log.float().exp()
        self.dt_bias = dt_bias.to(torch.float32, copy=True)

    @staticmethod
    def state_shape(heads: int, key_size: int, value_size: int) -> tuple[int, ...]:
        return heads, key_size, math.ceil(value_size / 32) * 32  # the kernel takes 32 at a time

    def forward_native(
        self, query: Tensor, key: Tensor, value: Tensor, a: Tensor, b: Tensor, layout: BatchLayout
    ) -> Tensor:
        def unit(x: Tensor) -> Tensor:  # -> [tokens, heads, key_size, 1]
            x = x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + 1e-6)
            return x.repeat_interleave(value.shape[1] // x.shape[1], dim=1)[..., None]

        query, key, size = unit(query) * key.shape[2] ** -0.5, unit(key), value.shape[2]
        decay, beta = (self.rates * softplus(a + self.dt_bias)).exp(), b.sigmoid()

        def step(row: int, state: Tensor) -> tuple[Tensor, Tensor]:
            state = state * decay[row, :, None, None]
            matrix = state[..., :size]
            error = value[row] - (matrix * key[row]).sum(dim=1)
            matrix += key[row] * (beta[row, :, None] * error)[:, None]
            return (matrix * query[row]).sum(dim=1), state

        return self._scan(value.new_empty(value.shape), layout, step)

    def forward_cpu(
        self, query: Tensor, key: Tensor, value: Tensor, a: Tensor, b: Tensor, layout: BatchLayout
    ) -> Tensor:
        out, inputs = self.kernels.empty(value.shape), (query, key, value, a, b)
        self.kernels.gated_delta_rule(
            out, self.states, *inputs, self.rates, self.dt_bias, *layout[:2], *layout[3:]
        )
        return out
