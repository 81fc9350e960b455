"""The checks at every start: of the kernels, and of replayed steps."""

import logging
from dataclasses import replace
from functools import partial

import torch

from corelm.configs.engine import BLOCK_SIZE
from corelm.model.check.kernels import Comparison, compare_ops
from corelm.model.layers import CausalLM, LayerStack
from corelm.model.load.loader import load_sample
from corelm.model.load.memory import CachePlan
from corelm.model.load.plan import ModelPlan
from corelm.model.run.batch import Chunk, Slots, flatten
from corelm.model.run.replay import ReplayingStack
from corelm.ops.formats.scanned_head import ScannedHead

logger = logging.getLogger(__name__)

PROBE_VOCABULARY = 1000


def check_kernels(plan: ModelPlan) -> list[str]:
    """Runs a layer of each structure and a part of the head. Returns the names of the wrong ops."""
    vocabulary = min(PROBE_VOCABULARY, plan.config.vocab_size)
    probe = replace(plan, cache=CachePlan(blocks=3, slots=3, max_len=2 * BLOCK_SIZE))
    tokens = [(37 * i + 11) % vocabulary for i in range(BLOCK_SIZE + 4)]
    # Several tokens expose strides; blocks out of order, paging; one token, the decode path.
    prefill = [
        Chunk(tokens[:-1], 0, [2, 0], 3, Slots(2, 2, {BLOCK_SIZE: 0})),
        Chunk(tokens[-3:], 0, [1], 1, Slots(1, 1)),
    ]
    decode = [Chunk(tokens[-1:], len(tokens) - 1, [2, 0], 1, Slots(2, 2))]
    from_snapshot = [Chunk(tokens[:2], BLOCK_SIZE, [2, 1], 1, Slots(0, 1))]
    load = partial(_load_probe, vocab_size=vocabulary)
    failures: dict[str, Comparison] = {}
    for comparison in compare_ops(probe, load, [prefill, decode, from_snapshot]):
        if comparison.failed:
            failures.setdefault(comparison.op, comparison)
    for failure in failures.values():
        logger.warning(
            "WRONG KERNEL: %s (%s) %s at %s. Its native form runs instead, which is slower. "
            "Please report this, with your CPU and model.",
            failure.op,
            plan.ops.isa,
            failure.raised or f"is off by {failure.error:.2g} of the largest value",
            failure.where,
        )
    return list(failures)


def _load_probe(plan: ModelPlan, vocab_size: int) -> CausalLM:
    model = load_sample(plan, vocab_size)
    if isinstance(head := model.lm_head.weight, ScannedHead):
        head.least_panels, head.most_panels = 2, 16  # only a part is rescored, as in the whole head
    return model


def check_replay(model: CausalLM, max_len: int) -> bool:
    """Whether decode steps can be recorded whole, and have the right bits when replayed."""
    # Four layers are enough for a tape to reuse its memory.
    layers = [*dict.fromkeys([*model.layers[:4], *model.distinct_layers()])]
    noise = torch.Generator().manual_seed(0)
    for tokens in (1, 2):
        steps = []
        for start in range(0, min(3 * tokens, max_len - tokens + 1), tokens):
            x = torch.randn(tokens, model.lm_head.hidden_size, generator=noise)
            _, layout, rows = flatten([Chunk([0] * tokens, start, [0], tokens)])
            steps.append((x, layout, rows))
        if len(steps) < 2:
            return False
        plain = LayerStack(layers, model.stack.run_layer)
        replaying = ReplayingStack(layers, model.stack.run_layer)
        expected = torch.cat([torch.cat(plain(*step)) for step in steps])
        actual = torch.cat([torch.cat(replaying(*step)) for step in steps])
        is_whole = not any(recording.tape.missed_op for recording in replaying.recordings.values())
        if not (is_whole and torch.equal(actual, expected)):
            return False
    return True
