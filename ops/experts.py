"""A mixture of experts: a router chooses a few small MLPs for each token."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from corelm.configs.ops import OpConfig
from corelm.ops.activation import silu
from corelm.ops.custom_op import CustomOp
from corelm.ops.formats.stacked import StackedWeights
from corelm.ops.formats.weight import KernelWeight, Weight
from corelm.ops.gates import gelu
from corelm.ops.linear import Linear

NO_ADDEND = torch.empty(0)


class Gate(IntEnum):
    SILU = 0
    GELU = 1
    CLAMPED_SILU = 2  # gpt-oss's, with `alpha` and `limit`


class Rule(NamedTuple):
    """How experts are weighed and gated. csrc/experts/routing.h reads these in order."""

    renormalize: bool = True  # the chosen weights add up to one
    uses_sigmoid: bool = False  # of each logit, in place of their softmax
    gate: Gate = Gate.SILU
    alpha: float = 1
    limit: float = 0


class Router(Linear):
    """It is small, and a slight error in it would choose another expert."""

    may_be_quantized = False


@CustomOp.register("experts")
class Experts(CustomOp):
    """`addend` plus each token's `top_k` gated MLPs, weighted by `logits` as the rule says.

    Ties go to the lower index. The loader gives it one expert at a time. A family may declare
    any of the tensors that `load` takes.
    """

    kernel_in_both_modes = may_be_quantized = True

    def __init__(
        self, ops: OpConfig, hidden_size: int, width: int, count: int, top_k: int, rule: Rule
    ) -> None:
        super().__init__(ops)
        self.hidden_size, self.width, self.count = hidden_size, width, count
        self.top_k, self.rule, self.factor = top_k, rule, 1.0  # the last is of every weight
        self.sparse_weights = 3 * count * hidden_size * width
        self.idle_weights = 3 * (count - top_k) * hidden_size * width

    def load(
        self,
        offsets: Tensor | float = 0,  # added to the sigmoids, only for the choice
        factors: Tensor | float = 1,  # of the weights
        gate_up_bias: Tensor | None = None,  # with gate and up in turns, as in gpt-oss
        down_bias: Tensor | None = None,
    ) -> None:
        ones = torch.ones(self.count)
        self._by_expert = torch.stack([ones * offsets, ones * factors * self.factor])
        self._rule_values, self.biases = torch.tensor(self.rule, dtype=torch.float32), NO_ADDEND
        if gate_up_bias is not None and down_bias is not None:
            parts = gate_up_bias[:, 0::2], gate_up_bias[:, 1::2], down_bias
            self.biases = torch.cat(parts, dim=1).float()
        self.clear()

    def clear(self) -> None:
        """Leaves it without experts."""
        self._natives: list[tuple[Weight, Weight]] = []
        self._stacks: list[StackedWeights] = []

    def add_expert(self, index: int, gate_up: Weight, down: Weight) -> None:
        """In order. A format that has no kernels runs natively."""
        self._rounds = down.rounds_inputs
        if isinstance(gate_up, KernelWeight) and isinstance(down, KernelWeight):
            self._stacks = self._stacks or [StackedWeights(w, self.count) for w in (gate_up, down)]
            for stack, weight in zip(self._stacks, (gate_up, down), strict=True):
                stack.put(index, weight)
        else:
            self._natives.append((gate_up, down))

    @property
    def tolerance(self) -> float:
        """If the activation is rounded, its last bit can move it by a whole step."""
        return 1e-2 if self._rounds else super().tolerance

    def ranks(self, logits: Tensor) -> Tensor:
        """The experts with the largest are chosen."""
        return logits.sigmoid() + self._by_expert[0] if self.rule.uses_sigmoid else logits

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, best first, and their weights."""
        chosen = self.ranks(logits).argsort(dim=1, descending=True, stable=True)[:, : self.top_k]
        chances = logits.sigmoid() if self.rule.uses_sigmoid else logits.softmax(dim=1)
        weights = chances.gather(1, chosen) + (logits * 0).sum(dim=1, keepdim=True)
        if self.rule.renormalize:
            weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-6 * self.rule.uses_sigmoid)
        return chosen, weights * self._by_expert[1, chosen]

    def activate(self, product: Tensor, expert: int) -> Tensor:
        """From an expert's first product to the input of its second."""
        bias = self.biases[expert, : 2 * self.width] if len(self.biases) else 0
        (gate, up), (*_, kind, alpha, limit) = (product + bias).chunk(2, dim=1), self.rule
        if kind != Gate.CLAMPED_SILU:
            return (silu if kind == Gate.SILU else gelu)(gate) * up
        gate = gate.clamp(max=limit)
        return gate / (1 + (gate * -alpha).exp()) * (up.clamp(-limit, limit) + 1)

    def forward_native(self, x: Tensor, logits: Tensor, addend: Tensor = NO_ADDEND) -> Tensor:
        chosen, weights = self.route(logits)
        results = x.new_empty(*chosen.shape, self.hidden_size)
        for expert in chosen.unique().tolist():
            (gate_up, down), (tokens, places) = (
                self._natives[expert],
                (chosen == expert).nonzero().T,
            )
            hidden = self.activate(gate_up.native_product(x[tokens]), expert)
            results[tokens, places] = down.native_product(hidden)
        if len(self.biases):
            results += self.biases[chosen, 2 * self.width :]
        mixed = (results * weights[..., None]).sum(dim=1)
        return mixed + addend if addend.ndim > 1 else mixed

    def forward_cpu(self, x: Tensor, logits: Tensor, addend: Tensor = NO_ADDEND) -> Tensor:
        if self._natives:
            return self.forward_native(x, logits, addend)
        out, (gate_up, down) = self.kernels.empty(x.shape), self._stacks
        rule = self.top_k, self._rule_values, self._by_expert, self.biases
        kernel = getattr(self.kernels, gate_up.kernel)
        kernel(out, x, logits, addend, *rule, *gate_up.operands, *down.operands)
        return out
