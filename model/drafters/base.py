"""What such drafters share: each row joins a token with the state that the token was drawn from."""

from typing import ClassVar

import torch
from torch import Tensor

from corelm.configs.engine import MOST_REPLAYED_TOKENS
from corelm.configs.errors import StartError
from corelm.model.layers import CausalLM
from corelm.ops.layer import Layer
from corelm.ops.layout import BatchLayout
from corelm.ops.linear import Linear


class DraftHead(CausalLM):
    """A row has the position of its state, one before its token's. `feed` comes before each step.

    Its `embed_tokens` is the served model's.
    """

    # With a cache of its own it reads every token. Without, it needs only the latest.
    has_cache: ClassVar[bool]
    has_vocabulary: ClassVar[bool]  # an `lm_head` of its own
    clusters: tuple[int, int] | None = None  # of that vocabulary: their number, and those scored
    vocab_size: int
    projection: Linear  # from a joined row to the layers' width

    def require_fit(self, served: CausalLM) -> None:
        """Both may be only declared."""
        own = self.vocab_size, self.projection.inputs // 2
        if own != (theirs := (served.lm_head.vocab_size, served.lm_head.hidden_size)):
            raise StartError(
                f"the drafter is for a model whose vocabulary and width are {own}, and this one's "
                f"are {theirs}: name the one that was trained for it"
            )

    def attach(self, served: CausalLM) -> None:
        """Takes what it shares with the served model."""
        self.embed_tokens = served.embed_tokens
        # A replay reads this very tensor. Its first values are for the check of replays.
        shape = MOST_REPLAYED_TOKENS, self.projection.inputs
        self._joined = self._replayed = torch.randn(shape, generator=torch.Generator())

    def feed(self, token_ids: Tensor, states: Tensor) -> None:
        self._joined = self.join(self.embed_tokens(token_ids), states)
        if len(token_ids) <= len(self._replayed):
            self._replayed[: len(token_ids)] = self._joined
            self._joined = self._replayed

    def forward(self, token_ids: Tensor, layout: BatchLayout, rows: Tensor) -> Tensor:
        x, residual = self.stack(self.projection(self._joined[: len(token_ids)]), layout, rows)
        return self.norm(x, residual)[0]

    def join(self, embeddings: Tensor, states: Tensor) -> Tensor:
        return torch.cat([embeddings, states], dim=1)

    def next_states(self, hidden: Tensor) -> Tensor:
        """From its own output: what stands in for the served model's states in the next guess."""
        return hidden

    def store(self, layout: BatchLayout) -> None:
        """Fills its cache for the rows that it was fed, and computes as little else as it can."""
        raise NotImplementedError

    def own_caches(self) -> list[Layer]:
        return [op for op in self.walk() if op.cache_spec and self.has_cache]
