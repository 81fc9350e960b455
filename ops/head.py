"""The vocabulary head."""

import math

import torch
from torch import Tensor

from corelm.configs.ops import OpConfig
from corelm.ops.custom_op import CustomOp
from corelm.ops.formats.quantized import CentredWeight
from corelm.ops.linear import ExactWeight
from corelm.ops.runtime.kernels import load_kernels
from corelm.ops.runtime.memory import reserve, short_lived


@CustomOp.register("vocab_head")
class VocabHead(CustomOp):
    """Logits and their token ids: each row's `top_k` best, or with `top_k` 0, all in id order.

    The best come first, ties go to the lower id, and NaN counts as best so that it is noticed.
    For an exact weight, the kernel `searches` for them in an int8 sketch, and finds the bits of the
    full product (csrc/head/head.cpp). `bits` and `input_sizes` are as for Linear.
    `allowed` is an int32 bitmask [rows, vocabulary / 32]; in a top k, other tokens count as -inf.
    """

    kernel_in_both_modes = True

    def __init__(
        self,
        config: OpConfig,
        weight: Tensor,
        bits: int | None = None,
        input_sizes: Tensor | None = None,
    ) -> None:
        super().__init__(config)
        self.kernels = load_kernels(config.isa, False)  # the head is never part of a graph
        self.vocab_size, self.hidden_size = weight.shape
        self.all_ids = torch.arange(self.vocab_size, dtype=torch.int32)
        self.searches = self.uses_kernel and not bits
        self.weight: ExactWeight | CentredWeight
        if bits:
            self.weight = CentredWeight(self.kernels, weight, bits, input_sizes)
            return
        self.weight = ExactWeight(config, self.kernels, weight, self.uses_kernel)
        if self.searches:
            self._packed, size = self.weight.data, self.kernels.sketch_capacity(self.weight.data)
            self._sketch = reserve(size, huge_bytes=size)
            self.kernels.sketch_weight(self._sketch, self._packed)

    def forward_native(
        self, hidden: Tensor, top_k: int, allowed: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._select(self.weight.native_product(hidden), top_k, allowed)

    def forward_cpu(
        self, hidden: Tensor, top_k: int, allowed: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if not (top_k and self.searches):
            logits = short_lived(len(hidden), self.vocab_size)
            self.weight.multiply(logits, hidden, torch.empty(0))
            return self._select(logits, top_k, allowed)
        logits = hidden.new_empty(len(hidden), top_k)
        ids = self.all_ids.new_empty(logits.shape)
        allowed = torch.empty(0) if allowed is None else allowed
        self.kernels.top_logits(logits, ids, hidden, self._packed, self._sketch, allowed)
        return logits, ids

    def embed(self, token_ids: Tensor) -> Tensor:
        """Rows of the weight in float32, so that a tied model holds its table once."""
        return self.weight.rows(token_ids)

    def _select(self, logits: Tensor, top_k: int, allowed: Tensor | None) -> tuple[Tensor, Tensor]:
        if not top_k:
            return logits, self.all_ids.expand(logits.shape)
        if allowed is not None:
            is_allowed = allowed[:, self.all_ids // 32] >> self.all_ids % 32 & 1
            logits = logits.masked_fill(is_allowed == 0, -math.inf)
        logits, ids = logits.sort(dim=1, descending=True, stable=True)
        return logits[:, :top_k], ids[:, :top_k].int()
