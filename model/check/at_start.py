"""The checks at every start: of the kernels, and of replayed steps."""

import logging
from dataclasses import replace

import torch

from corelm.configs.engine import BLOCK_SIZE
from corelm.model.check.kernels import Comparison, compare_ops
from corelm.model.layers import Decoder
from corelm.model.load.builder import Builder
from corelm.model.run.batch import Chunk, Slots, flatten
from corelm.model.run.replay import LayerStack

logger = logging.getLogger(__name__)

PROBE_VOCABULARY = 1000


def check_kernels(build: Builder) -> list[str]:
    """Runs the model's first layer of each kind and a part of its head. Returns the wrong ops."""
    vocabulary = min(PROBE_VOCABULARY, build.config.vocab_size)
    probe = replace(
        build,
        mixers=build.first_of_each_kind,
        max_len=2 * BLOCK_SIZE,
        cache_blocks=3,
        state_slots=3,
        vocab_rows=vocabulary,
    )
    tokens = [(37 * i + 11) % vocabulary for i in range(BLOCK_SIZE + 4)]
    # Several tokens expose strides; blocks out of order, paging; one token, the decode path.
    prefill = [
        Chunk(tokens[:-1], 0, [2, 0], 3, Slots(2, 2, {BLOCK_SIZE: 0})),
        Chunk(tokens[-3:], 0, [1], 1, Slots(1, 1)),
    ]
    decode = [Chunk(tokens[-1:], len(tokens) - 1, [2, 0], 1, Slots(2, 2))]
    from_snapshot = [Chunk(tokens[:2], BLOCK_SIZE, [2, 1], 1, Slots(0, 1))]
    failures: dict[str, Comparison] = {}
    for comparison in compare_ops(probe, [prefill, decode, from_snapshot]):
        if comparison.failed:
            failures.setdefault(comparison.op, comparison)
    for failure in failures.values():
        logger.warning(
            "WRONG KERNEL: %s (%s) %s at %s. Its native form runs instead, which is slower. "
            "Please report this, with your CPU and model.",
            failure.op,
            build.ops.isa,
            failure.raised or f"is off by {failure.error:.2g} of the largest value",
            failure.where,
        )
    return list(failures)


def check_replay(decoder: Decoder, build: Builder) -> bool:
    """Whether replayed steps have the right bits. They do not if an op runs in plain torch."""
    # Four layers are enough for a tape to reuse its memory.
    kinds = build.first_of_each_kind
    layers = [layer for index, layer in decoder.layers.items() if index < 4 or index in kinds]
    noise = torch.Generator().manual_seed(0)
    for tokens in (1, 2):
        steps, results = [], []
        for start in range(0, min(3 * tokens, build.max_len - tokens + 1), tokens):
            x = torch.randn(tokens, decoder.lm_head.hidden_size, generator=noise)
            steps.append((x, *flatten([Chunk([0] * tokens, start, [0], tokens)])[1:]))
        if len(steps) < 2:
            return False
        for replays in (False, True):
            probe = LayerStack(layers, decoder.stack.run_layer)
            probe.replays = replays
            results.append(torch.cat([torch.cat(probe(*step)) for step in steps]))
        if not torch.equal(*results):
            return False
    return True
