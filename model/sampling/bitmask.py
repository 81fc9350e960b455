"""Sets of token ids, one bit each, as llguidance writes them and the head reads them."""

import math
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

Bitmask = NDArray[np.int32]


def words(vocab_size: int) -> int:
    return math.ceil(vocab_size / 32)


def bitmask(token_ids: Collection[int], vocab_size: int) -> Bitmask:
    flags = np.zeros(words(vocab_size) * 32, bool)
    flags[list(token_ids)] = True
    return np.packbits(flags, bitorder="little").view(np.int32)


def all_but(token_ids: Collection[int], vocab_size: int) -> Bitmask:
    padding = range(vocab_size, words(vocab_size) * 32)
    return ~bitmask([*token_ids, *padding], vocab_size)
