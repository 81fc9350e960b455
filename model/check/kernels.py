"""Compares kernels with their native forms, on the tensors that a model really passes."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from corelm.model.layers import CausalLM
from corelm.model.load.plan import ModelPlan
from corelm.model.run.batch import Chunk, flatten
from corelm.model.sampling.bitmask import words
from corelm.ops.attention import PagedAttention
from corelm.ops.custom_op import CustomOp, intercept_ops
from corelm.ops.linear import Linear
from corelm.ops.sampler import Draw, TokenSampler
from corelm.ops.vocabulary import NO_MASK, VocabHead

# The size of attention scores up to which rounding them stays well within the tolerance.
MOST_SCORE, MOST_INT8_SCORE = 1024, 32
LEAST_WIDTH = 8


@dataclass(frozen=True)
class Comparison:
    op: str
    where: str
    error: float  # as a share of the largest value in its row; infinite if the kernel raised
    tolerance: float
    raised: str = ""

    @property
    def failed(self) -> bool:
        return not self.error <= self.tolerance


def compare_ops(
    plan: ModelPlan, load: Callable[[ModelPlan], CausalLM], steps: Sequence[Sequence[Chunk]]
) -> list[Comparison]:
    """Runs a native model, and gives each op's input to its twin in a model with kernels.

    Only native results flow on, so one wrong kernel cannot get the later ones blamed.
    """
    eager = replace(plan.ops, compiled=False, custom_ops=("all",))
    native = load(replace(plan, ops=eager.without(*CustomOp.registry)))
    checked = load(replace(plan, ops=eager))
    twins: dict[Any, Any] = dict(zip(native.walk(), checked.walk(), strict=True))
    comparisons: list[Comparison] = []
    keys: dict[object, Tensor] = {}  # the latest in each cache, which several layers may read

    def run_both(op: CustomOp, *args: Any) -> Any:
        expected = op.forward_native(*args)
        if op.kernel_runs_under(
            plan.ops if op.path.startswith("layers.") else plan.ops.uncompiled()
        ):
            if isinstance(op, VocabHead) and op.weight.rescores:
                comparisons.extend(_compare_rescoring(op, twins[op], args))
                return expected
            # An op that the loader cannot reach has no weights or cache, so it is its own twin.
            comparisons.append(
                compare_call(twins.get(op, op), args, expected, usual_results(op, args))
            )
            if isinstance(op, PagedAttention) and (excess := _score_excess(op, args, keys)) > 1:
                comparisons[-1] = replace(comparisons[-1], tolerance=op.tolerance * excess)
                args = _scaled_in_its_strides(args[0], 1 / excess), *args[1:]
                comparisons.append(compare_call(twins[op], args, op.forward_native(*args)))
        return expected

    head = native.lm_head
    if head.kernel_runs_under(plan.ops):
        token_ids = flatten(steps[0])[0]
        error = relative_error(*(m.embed_tokens.weight.rows(token_ids) for m in (checked, native)))
        comparisons.append(Comparison(head.name, "embed_tokens", error, 0))
    with intercept_ops(run_both):
        for chunks in steps:
            hidden = native(*flatten(chunks))
            top_k, shape = min(5, head.vocab_size), (len(hidden), words(head.vocab_size))
            mask = torch.full(shape, 0x1248, dtype=torch.int32)
            draws = _varied_draws(len(hidden), head.vocab_size)
            for count, allowed in ((0, NO_MASK), (top_k, NO_MASK), (top_k, mask)):
                head.sample(hidden, count, allowed, NO_MASK, *draws)
            head.sampler(head(hidden, 0)[0], NO_MASK, mask, *draws)
            if head.weight.rescores:
                head(hidden, 0, NO_MASK, mask)
    return comparisons


def _compare_rescoring(head: VocabHead, twin: VocabHead, args: Any) -> list[Comparison]:
    """A last bit decides whether a token at the edge is rescored, so both forms take one scan."""
    expected = head.weight.native_product(args[0])
    scan = torch.full_like(expected, math.nan)
    with suppress(Exception):  # compare_call reports it
        twin.weight.multiply(scan, args[0], torch.empty(0))
    own = Comparison(head.name, head.path, relative_error(scan, expected), head.tolerance)
    return [compare_call(twin, args, head.complete(scan, *args)), own]


def _varied_draws(rows: int, vocab_size: int) -> tuple[Tensor, Tensor]:
    """The sampler's settings and adjustments. The first kind has the most steps."""
    kinds = [Draw(2, 0, 0.6, 1e-9), Draw(2, 4, 0.9), Draw()]
    draws = [
        kinds[row % 3]._replace(
            position=row, biases_end=1, penalties_start=row, penalties_end=row + 1
        )
        for row in range(rows)
    ]
    adjustments = [[row % vocab_size, 1, 1.5, 0.5] for row in range(rows)]
    return torch.tensor(draws, dtype=torch.float64), torch.tensor(adjustments)


def usual_results(op: CustomOp, args: Any) -> Tensor | None:
    """A narrow product's row may cancel to nothing. These results show the size of its terms."""
    if not isinstance(op, Linear) or op.outputs >= LEAST_WIDTH:
        return None
    return torch.cat([op.forward_native(args[0].roll(i, 1)) for i in range(LEAST_WIDTH)], dim=1)


def compare_call(
    twin: CustomOp, args: Any, expected: Any, usual: Tensor | None = None
) -> Comparison:
    allowed, where = twin.tolerance, twin.path or type(twin).__name__
    try:
        actual = twin.forward_cpu(*args)
    except Exception as error:  # a kernel that refuses a layout is as unusable as a wrong one
        return Comparison(twin.name, where, math.inf, allowed, f"raised {error!r}")
    if isinstance(twin, VocabHead):
        # Near ties may swap ids, so ids are judged by the kernel's own full logits.
        full = twin.forward_cpu(args[0], 0, *args[2:])[0]
        picked = full.gather(1, actual[1].long().clamp(0, full.shape[1] - 1))
        picked = picked.masked_fill(actual[0] == -math.inf, -math.inf)
        actual, expected = (actual[0], picked), (expected[0], expected[0])
    elif isinstance(twin, TokenSampler):  # another token is wrong, however near its id
        actual, expected = (actual == expected).float(), torch.ones(len(expected))
    elif twin.cache_spec:  # one head's result may cancel to nothing, so a row is a whole token
        actual, expected = actual.flatten(1), expected.flatten(1)
    elif usual is not None:
        actual, expected = (torch.cat([result, usual], dim=1) for result in (actual, expected))
    if not isinstance(expected, tuple):
        actual, expected = (actual,), (expected,)
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    return Comparison(twin.name, where, max(errors), allowed)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference, as a share of the largest value in its row. NaN must meet NaN."""
    if actual.shape != expected.shape or not torch.equal(actual.isfinite(), expected.isfinite()):
        return math.inf
    if not expected.numel():
        return 0.0
    difference = (actual - expected).nan_to_num(0, 0, 0).abs()
    scale = expected.nan_to_num(0, 0, 0).abs().amax(dim=-1, keepdim=True)
    return float((difference / scale.clamp(min=1e-30)).max())


def _score_excess(op: PagedAttention, args: Any, latest: dict[object, Tensor]) -> float:
    """By what factor a score's terms can pass the size that the tolerance allows for.

    Softmax turns a score's absolute error into a relative one, so with huge scores (Qwen2.5's
    biases reach the hundreds) two right forms differ in proportion. The op is then also compared on
    a query scaled down by this factor, at the usual tolerance.
    """
    query, key = args[0], args[1] if len(args[1]) else latest[op.cache]
    latest[op.cache] = key
    keys = key.abs().amax(dim=0).repeat_interleave(query.shape[1] // key.shape[1], dim=0)
    largest = float((query.abs() * keys).sum(dim=-1).nan_to_num(0, 0, 0).max()) * op.scale
    return largest / (MOST_INT8_SCORE if op.cache.data.dtype == torch.int8 else MOST_SCORE)


def _scaled_in_its_strides(x: Tensor, factor: float) -> Tensor:
    return torch.empty_strided(x.shape, x.stride()).copy_(x * factor)
