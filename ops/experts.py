"""A mixture of experts: a router chooses a few small MLPs for each token."""

import torch
from torch import Tensor

from corelm.configs.ops import OpConfig
from corelm.ops.activation import silu
from corelm.ops.custom_op import CustomOp
from corelm.ops.formats.stacked import StackedWeights
from corelm.ops.formats.weight import KernelWeight, Weight
from corelm.ops.linear import Linear

NO_ADDEND = torch.empty(0)


class Router(Linear):
    """It is small, and a slight error in it would choose another expert."""

    may_be_quantized = False


@CustomOp.register("experts")
class Experts(CustomOp):
    """`addend` plus each token's `top_k` SwiGLU experts, weighted by the softmax of `logits`.

    Ties go to the lower index. With `renormalize`, the chosen weights add up to one.
    The loader gives it one expert at a time.
    """

    kernel_in_both_modes = may_be_quantized = True

    def __init__(
        self, ops: OpConfig, hidden_size: int, width: int, count: int, top_k: int, renormalize: bool
    ) -> None:
        super().__init__(ops)
        self.hidden_size, self.width, self.count = hidden_size, width, count
        self.top_k, self.renormalize = top_k, renormalize
        self.sparse_weights = 3 * count * hidden_size * width
        self.idle_weights = 3 * (count - top_k) * hidden_size * width

    def load(self) -> None:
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

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, best first, and their weights."""
        chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : self.top_k]
        weights = logits.softmax(dim=1).gather(1, chosen) + (logits * 0).sum(dim=1, keepdim=True)
        return chosen, weights / weights.sum(dim=1, keepdim=True) if self.renormalize else weights

    def forward_native(self, x: Tensor, logits: Tensor, addend: Tensor = NO_ADDEND) -> Tensor:
        chosen, weights = self.route(logits)
        results = x.new_empty(*chosen.shape, self.hidden_size)
        for expert in chosen.unique().tolist():
            (gate_up, down), (tokens, places) = (
                self._natives[expert],
                (chosen == expert).nonzero().T,
            )
            gate, up = gate_up.native_product(x[tokens]).chunk(2, dim=1)
            results[tokens, places] = down.native_product(silu(gate) * up)
        mixed = (results * weights[..., None]).sum(dim=1)
        return mixed + addend if addend.ndim > 1 else mixed

    def forward_cpu(self, x: Tensor, logits: Tensor, addend: Tensor = NO_ADDEND) -> Tensor:
        if self._natives:
            return self.forward_native(x, logits, addend)
        out, (gate_up, down) = self.kernels.empty(x.shape), self._stacks
        rule = self.top_k, self.renormalize
        kernel = getattr(self.kernels, gate_up.kernel)
        kernel(out, x, logits, addend, *rule, *gate_up.operands, *down.operands)
        return out
