"""From token ids to hidden states, and from hidden states to logits."""

import math

import torch
from torch import Tensor

from corelm.configs.ops import OpConfig
from corelm.ops.custom_op import CustomOp
from corelm.ops.formats.weight import Weight, unpack_bitmask
from corelm.ops.layer import Layer
from corelm.ops.sampler import TokenSampler

NO_MASK = torch.empty(0)


class Embedding(Layer):
    def __init__(self, vocab_size: int, hidden_size: int) -> None:
        self.declare_matrix(vocab_size, hidden_size)

    def load(self, weight: Weight) -> None:
        self.weight = weight

    def forward(self, token_ids: Tensor) -> Tensor:
        return self.weight.rows(token_ids)


@CustomOp.register("vocab_head")
class VocabHead(CustomOp):
    """Logits and their token ids: each row's `top_k` best, or with `top_k` 0, all in id order.

    The best come first, ties go to the lower id, and NaN counts as best so that it is noticed.
    `allowed` is an int32 bitmask [rows, vocabulary / 32]; in a top k, other tokens count as -inf.
    A weight that `rescores` gives its full precision to the best allowed and all `required` tokens.
    """

    kernel_in_both_modes = True

    def __init__(self, ops: OpConfig, vocab_size: int, hidden_size: int) -> None:
        super().__init__(ops.uncompiled())
        self.sampler = TokenSampler(ops.uncompiled())
        self.vocab_size, self.hidden_size, self.rescoring = vocab_size, hidden_size, ops.rescoring
        self.declare_matrix(vocab_size, hidden_size, name="{outside}lm_head.weight")

    def load(self, weight: Weight) -> None:
        self.weight, self.vocab_size = weight, weight.outputs
        self.all_ids = torch.arange(self.vocab_size, dtype=torch.int32)

    @property
    def searches(self) -> bool:
        """Whether a top k costs less than all the logits."""
        return self.uses_kernel and self.weight.searches

    def sample(
        self, hidden: Tensor, top_k: int, allowed: Tensor, required: Tensor, *draws: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each row's new token, and its logits. `draws` are TokenSampler's last two arguments."""
        logits, ids = self(hidden, top_k, allowed, required)
        return self.sampler(logits, ids if top_k else NO_MASK, allowed, *draws), logits

    def forward_native(
        self, hidden: Tensor, top_k: int, allowed: Tensor = NO_MASK, required: Tensor = NO_MASK
    ) -> tuple[Tensor, Tensor]:
        return self.complete(self.weight.native_product(hidden), hidden, top_k, allowed, required)

    def forward_cpu(
        self, hidden: Tensor, top_k: int, allowed: Tensor = NO_MASK, required: Tensor = NO_MASK
    ) -> tuple[Tensor, Tensor]:
        if top_k and self.searches:
            return self.weight.top_logits(hidden, top_k, allowed)
        logits = self.kernels.empty_logits(len(hidden), self.vocab_size)
        self.weight.multiply(logits, hidden, torch.empty(0))
        return self.complete(logits, hidden, top_k, allowed, required)

    def complete(
        self,
        logits: Tensor,
        hidden: Tensor,
        top_k: int,
        allowed: Tensor = NO_MASK,
        required: Tensor = NO_MASK,
    ) -> tuple[Tensor, Tensor]:
        """From the weight's product, which it rescores in place."""
        self.weight.rescore(logits, hidden, allowed, required, self.rescoring)
        if not top_k:
            return logits, self.all_ids.expand(logits.shape)
        if len(allowed):
            logits = logits.masked_fill(~unpack_bitmask(allowed, self.vocab_size), -math.inf)
        logits, ids = logits.sort(dim=1, descending=True, stable=True)
        return logits[:, :top_k], ids[:, :top_k].int()
