"""Compares kernels with their native forms, on the tensors that a model really passes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from corelm.model.layers import Decoder
from corelm.model.load.builder import Builder
from corelm.model.run.batch import Chunk, flatten
from corelm.model.sampling.bitmask import words
from corelm.ops import CustomOp, PagedAttention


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


def compare_ops(build: Builder, steps: Sequence[Sequence[Chunk]]) -> list[Comparison]:
    """Runs a native model, and gives each op's input to its twin in a model with kernels.

    Only native results flow on, so one wrong kernel cannot get the later ones blamed.
    """
    in_use = [name for name, op in CustomOp.registry.items() if op.kernel_runs_under(build.ops)]
    eager = replace(build.ops, compiled=False, custom_ops=("all",))
    native = Decoder(replace(build, ops=eager.without(*CustomOp.registry)))
    checked = Decoder(replace(build, ops=eager))
    twins = dict(named_ops(checked))
    comparisons: list[Comparison] = []

    def run_both(where: str, op: CustomOp, *args: Any) -> Any:
        expected = op.forward_native(*args)
        comparisons.append(compare_call(twins[where], where, args, expected))
        return expected

    for where, op in named_ops(native):
        if op.name in in_use:
            op.form = partial(run_both, where)
    if native.embedding is None and native.lm_head.name in in_use:
        token_ids = flatten(steps[0])[0]
        error = relative_error(checked.lm_head.embed(token_ids), native.lm_head.embed(token_ids))
        comparisons.append(Comparison(native.lm_head.name, "embed_tokens", error, 0))
    vocab_size = native.lm_head.vocab_size
    for chunks in steps:
        hidden = native(*flatten(chunks))
        native.lm_head(hidden, 0)
        top_k, shape = min(5, vocab_size), (len(hidden), words(vocab_size))
        native.lm_head(hidden, top_k)
        native.lm_head(hidden, top_k, torch.full(shape, 0x1248, dtype=torch.int32))
    return comparisons


def named_ops(decoder: Decoder) -> Iterator[tuple[str, CustomOp]]:
    """Each op once, with a path such as layers.0.self_attn.q_norm."""
    seen: set[int] = set()

    def walk(node: Any, path: str) -> Iterator[tuple[str, CustomOp]]:
        if isinstance(node, CustomOp):
            if id(node) not in seen:
                seen.add(id(node))
                yield path.lstrip("."), node
        elif isinstance(node, dict) or type(node).__module__.startswith("corelm.model"):
            for name, child in (node if isinstance(node, dict) else vars(node)).items():
                yield from walk(child, f"{path}.{name}")

    return walk(decoder, "")


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference, as a share of the largest value in its row. NaN must meet NaN."""
    if actual.shape != expected.shape or not torch.equal(actual.isfinite(), expected.isfinite()):
        return math.inf
    if not expected.numel():
        return 0.0
    difference = (actual - expected).nan_to_num(0, 0, 0).abs()
    scale = expected.nan_to_num(0, 0, 0).abs().amax(dim=-1, keepdim=True)
    return float((difference / scale.clamp(min=1e-30)).max())


def tolerance(op: CustomOp) -> float:
    """For sums in another order; or for softmax weights in bfloat16, on values that may cancel."""
    if isinstance(op, PagedAttention) and op.rounds_to_bfloat16:
        return 3e-2
    return 5e-4 if op.kernel_in_both_modes else 1e-5


def compare_call(twin: CustomOp, where: str, args: Any, expected: Any) -> Comparison:
    allowed = tolerance(twin)
    try:
        actual = twin(*args)
    except Exception as error:  # a kernel that refuses a layout is as unusable as a wrong one
        return Comparison(twin.name, where, math.inf, allowed, f"raised {error!r}")
    if twin.name == "vocab_head":
        # Near ties may swap ids, so ids are judged by the kernel's own full logits.
        full = twin(args[0], 0)[0]
        picked = full.gather(1, actual[1].long().clamp(0, full.shape[1] - 1))
        picked = picked.masked_fill(actual[0] == -math.inf, -math.inf)
        actual, expected = (actual[0], picked), (expected[0], expected[0])
    elif twin.has_memory:  # one head's result may cancel to nothing, so a row is a whole token
        actual, expected = actual.flatten(1), expected.flatten(1)
    pairs = (
        zip(actual, expected, strict=True) if isinstance(expected, tuple) else [(actual, expected)]
    )
    return Comparison(twin.name, where, max(relative_error(*pair) for pair in pairs), allowed)
