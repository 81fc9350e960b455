"""Where each row of a flat batch belongs, for the ops that have a cache."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor


class BatchLayout(NamedTuple):
    """Where the rows of a flat batch belong. All int32, but for the last."""

    positions: Tensor  # [tokens], consecutive within a sequence
    starts: Tensor  # [sequences + 1], each sequence's first row, then the number of rows
    block_tables: Tensor  # [sequences, blocks], padded with any value
    slots: Tensor  # [sequences, 2], where a recurrent state is read, and where it is left
    snapshots: Tensor  # [tokens], a slot that gets a copy of the state after this token, or -1
    text_lengths: Tensor  # [tokens], of each one's whole text so far, which LongRoPE depends on
    token_inputs: Tensor = torch.empty(0)  # what a family hands to every layer, for each token

    def sequences(self) -> Iterator[tuple[int, slice]]:
        """The index and rows of each sequence that has any."""
        for index, (start, end) in enumerate(pairwise(self.starts.tolist())):
            if end > start:
                yield index, slice(start, end)
