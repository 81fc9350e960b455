"""A head whose logits have a soft cap."""

from typing import Any

from torch import Tensor

from corelm.configs.ops import OpConfig
from corelm.ops.custom_op import CustomOp
from corelm.ops.vocabulary import VocabHead


@CustomOp.register("soft_cap")
class SoftCap(CustomOp):
    """cap * tanh(x / cap). What is not finite stays, so that it is noticed."""

    def __init__(self, ops: OpConfig, cap: float = 30) -> None:
        super().__init__(ops.uncompiled())
        self.cap = float(cap)

    def forward_native(self, x: Tensor) -> Tensor:
        return ((x / self.cap).tanh() * self.cap).where(x.isfinite(), x)

    def forward_cpu(self, x: Tensor) -> Tensor:
        out = self.kernels.empty_logits(*x.shape)
        self.kernels.soft_cap(out, x, self.cap)
        return out


class CappedHead(VocabHead):
    # The cap can make two logits equal. A search would break that tie otherwise than the sampler.
    searches = False

    def __init__(self, ops: OpConfig, vocab_size: int, hidden_size: int, cap: float) -> None:
        super().__init__(ops, vocab_size, hidden_size)
        self.soft_cap = SoftCap(ops, cap)

    def __call__(self, *args: Any) -> tuple[Tensor, Tensor]:
        logits, ids = super().__call__(*args)
        return self.soft_cap(logits), ids
