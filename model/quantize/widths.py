"""Chooses the matrices that get more bits: those whose rounding costs most for their size.

A matrix's cost is the KL of a model in which it alone is rounded. So a short text branches off at
each matrix, and every branch goes on through the unquantized layers that follow.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from corelm.model.load.plan import ModelPlan
from corelm.model.quantize.candidates import Candidates, quantized_linears
from corelm.model.quantize.layerwise import LayerwiseModel
from corelm.model.quantize.products import table_product
from corelm.model.quantize.streams import Texts, TextStream
from corelm.ops.capped_head import CappedHead
from corelm.ops.linear import Linear
from corelm.ops.vocabulary import VocabHead

PROBE_LENGTH = 128
# One matrix's error is hardly above the noise of bfloat16 in later layers, so it is magnified.
# KL grows with the square of a small error, so costs stay about in proportion.
MAGNIFIED = 3
LIKELY_TOKENS = 64  # the KL is taken over these alone, which needs few of the head's rows


class Widths(NamedTuple):
    narrow: int
    wide: int
    wide_share: float  # of the weights in linear layers, at most


WIDTHS = {4: Widths(4, 5, 1 / 3), 5: Widths(5, 8, 1 / 7)}


def probe_count(layers: int) -> int:
    """Of texts. The work grows with the square of a model's depth, so deep ones have fewer."""
    return max(2, min(4, 64 // layers))


def choose_wide(ops: list[Linear], costs: dict[str, float], share: float) -> set[str]:
    """Costs and the result go by the ops' paths."""
    sizes = {op.path: op.inputs * op.outputs for op in ops}
    room, chosen = share * sum(sizes.values()), set()
    for path in sorted(sizes, key=lambda path: -costs[path] / sizes[path]):
        if sizes[path] <= room:
            room -= sizes[path]
            chosen.add(path)
    return chosen


def rounding_costs(
    plan: ModelPlan, candidates: Candidates, bits: int, texts: Texts
) -> dict[str, float]:
    """`texts` must be other than those of calibration, whose errors feedback has cancelled."""
    original, branches = LayerwiseModel(plan), dict[str, TextStream]()
    texts = [text[:PROBE_LENGTH] for text in texts[: probe_count(len(original.model.layers))]]
    exact = TextStream(original.model, texts, plan.cache)
    for layer in original.layers("Choosing widths"):
        original.loader.prepare(layer)
        for branch in branches.values():
            branch.advance(layer)
        before = exact.branch()
        exact.advance(layer)
        for op in quantized_linears(layer):
            unrounded, rounded = op.weight, candidates.weight(op, bits)
            [op.weight] = original.loader.convert(op, [rounded])
            branch = branches[op.path] = before.branch()
            branch.advance(layer)
            branch.magnify(exact, MAGNIFIED)
            op.weight = unrounded
    paths, model = [*branches], original.model
    expected = exact.hidden_states(model)
    actual = [branches.pop(path).hidden_states(model) for path in paths]
    sums = [_divergences(model.lm_head, *rows) for rows in zip(expected, *actual, strict=True)]
    costs = torch.stack(sums).sum(dim=0) / sum(map(len, texts)) / MAGNIFIED**2
    return dict(zip(paths, costs.tolist(), strict=True))


def _divergences(head: VocabHead, expected: Tensor, *actual: Tensor) -> Tensor:
    """From hidden states [rows, hidden] to each branch's KL, summed over the rows."""
    ids = table_product(expected, head.weight).topk(min(LIKELY_TOKENS, head.vocab_size)).indices
    rows = head.weight.rows(ids.flatten()).unflatten(0, ids.shape)
    logits = torch.einsum("brh,rth->brt", torch.stack([expected, *actual]), rows)
    logits = head.soft_cap.forward_native(logits) if isinstance(head, CappedHead) else logits
    logprobs = logits.double().log_softmax(dim=2)
    return (logprobs[0].exp() * (logprobs[0] - logprobs[1:])).sum(dim=(1, 2))
