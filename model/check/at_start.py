"""The checks at every start: of the kernels, and of replayed steps."""

import logging
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from corelm.configs.engine import BLOCK_SIZE
from corelm.configs.ops import OpConfig
from corelm.configs.rescoring import Rescoring
from corelm.model.check.failures import report_failures
from corelm.model.check.kernels import compare_ops
from corelm.model.layers import CausalLM, LayerStack
from corelm.model.load.loader import load_sample
from corelm.model.load.memory import CachePlan
from corelm.model.load.plan import ModelPlan
from corelm.model.load.slots import WindowPool
from corelm.model.run.batch import Chunk, Slots, flatten
from corelm.model.run.replay import HeadInputs, Replayer
from corelm.ops.runtime.isa import FALLBACKS
from corelm.ops.runtime.tape import NotReplayableError
from corelm.ops.sampler import Draw
from corelm.ops.vocabulary import NO_MASK

logger = logging.getLogger(__name__)

PROBE_VOCABULARY, PROBE_WINDOW = 1000, 20


def sound_ops(plan: ModelPlan, check: Callable[[ModelPlan], list[str]] | None = None) -> OpConfig:
    """An op whose kernel fails the check runs natively, unless its level has a fallback."""
    wrong = (check or check_kernels)(plan)
    if wrong and (lower := FALLBACKS.get(plan.ops.isa)):
        return sound_ops(replace(plan, ops=replace(plan.ops, isa=lower)), check)
    return plan.ops.without(*wrong)


def check_kernels(plan: ModelPlan) -> list[str]:
    """Runs a layer of each structure and a part of the head. Returns the names of the wrong ops."""
    vocabulary = min(PROBE_VOCABULARY, plan.config.vocab_size)
    pool = WindowPool(3, torch.tensor([1, 2, 0], dtype=torch.int32))
    cache = CachePlan(blocks=3, slots=3, max_len=2 * BLOCK_SIZE, window_pool=pool)
    config = replace(plan.config, window=min(plan.config.window, PROBE_WINDOW))
    # Only a part is rescored, as in the whole head.
    ops = replace(plan.ops, rescoring=Rescoring(2, 16, plan.ops.rescoring.margin))
    probe = replace(plan, cache=cache, config=config, ops=ops)
    tokens = [(37 * i + 11) % vocabulary for i in range(BLOCK_SIZE + 4)]
    # Several tokens expose strides; blocks out of order, paging; one token, the decode path.
    prefill = [
        Chunk(tokens[:-1], 0, [2, 0], 3, Slots(2, 2, {BLOCK_SIZE: 0})),
        Chunk(tokens[-3:], 0, [1], 1, Slots(1, 1)),
    ]
    decode = [Chunk(tokens[-1:], len(tokens) - 1, [2, 0], 1, Slots(2, 2))]
    from_snapshot = [Chunk(tokens[:2], BLOCK_SIZE, [2, 1], 1, Slots(0, 1))]
    load = partial(load_sample, vocab_size=vocabulary)
    return report_failures(compare_ops(probe, load, [prefill, decode, from_snapshot]), plan.ops.isa)


def check_replay(model: CausalLM, max_len: int) -> bool:
    """Whether steps can be recorded whole, and have the right bits when replayed."""
    # Four layers are enough for a tape to reuse its memory.
    short = copy(model)
    short.layers = [*dict.fromkeys([*model.layers[:4], *model.distinct_layers()])]
    short.stack = LayerStack(short.layers, model.stack.run_layer)
    head, replayer = model.lm_head, Replayer(short)
    steps = [Chunk([0, 1, 2], 0, [0], 3), Chunk([3], 3, [0], 1)]
    if min(max_len, head.vocab_size) < 4:
        return False
    expected = [short(*flatten([chunk])) for chunk in steps]
    for chunk, hidden, top_k in zip(steps, expected, (0, int(head.searches)), strict=True):
        settings = torch.tensor([Draw()] * chunk.wanted, dtype=torch.float64)
        inputs = NO_MASK, NO_MASK, settings, torch.empty(0, 4)
        try:
            actual = replayer.run([chunk], top_k, HeadInputs(*inputs))
        except NotReplayableError as error:
            logger.info("Steps cannot be replayed: %s.", error)
            return False
        tokens, logits = head.sample(hidden, top_k, *inputs)
        has_same_logits = np.array_equal(actual.logits[: chunk.wanted], logits)
        if not has_same_logits or actual.tokens[: chunk.wanted].tolist() != tokens.tolist():
            return False
    return True
