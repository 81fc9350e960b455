"""Which tokens a head computes in full, after a scan of its weights' upper four bits.

They are the best of all, the best of the wanted ones, and the required ones. That depends on
nothing but a row's own input, so batching cannot change a result.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from corelm.configs.rescoring import Rescoring
from corelm.ops.formats.codebook import PANEL
from corelm.ops.formats.weight import unpack_bitmask


def chosen_tokens(logits: Tensor, wanted: Tensor, required: Tensor, rule: Rescoring) -> Tensor:
    """A mask like `logits`. `wanted` and `required` are bitmasks, or empty."""
    is_chosen, tokens = _is_among_best(logits, rule), logits.shape[1]
    if len(wanted):
        is_wanted = unpack_bitmask(wanted, tokens)
        is_chosen |= is_wanted & _is_among_best(logits.masked_fill(~is_wanted, -math.inf), rule)
    if len(required):
        is_chosen |= unpack_bitmask(required, tokens)
    return is_chosen


def _is_among_best(logits: Tensor, rule: Rescoring) -> Tensor:
    padded = pad(logits, (0, -logits.shape[1] % PANEL), value=-math.inf)
    maxima = padded.unflatten(1, (-1, PANEL)).amax(dim=2)
    least, most, margin = rule
    best = pad(maxima, (0, most), value=-math.inf).topk(most).values
    bar = torch.maximum(best[:, 0] - margin, best[:, -1])
    return logits >= torch.minimum(bar, best[:, least - 1])[:, None]
