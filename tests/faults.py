"""Wrong kernels to plant. Each takes the real `forward_cpu`, the op and its arguments."""

import torch

from corelm.ops.activation import SiluAndMul
from corelm.ops.attention import PagedAttention
from corelm.ops.experts import Experts
from corelm.ops.gates import GeluAndMul, RMSNormGated, SigmoidAndMul
from corelm.ops.linear import Linear
from corelm.ops.norms import RMSNorm
from corelm.ops.recurrent import CausalConv1d, GatedDeltaRule
from corelm.ops.rotary import RotaryEmbedding
from corelm.ops.sampler import TokenSampler
from corelm.ops.scaling import GemmaRMSNorm, Scale
from corelm.ops.vocabulary import VocabHead


def as_if_packed(x):
    return x.as_strided(x.shape, x.new_empty(x.shape).stride())


def refuses(real, op, *args):
    raise ValueError("a tensor must be contiguous")


def wrong_ids(real, op, hidden, top_k, *allowed):
    logits, ids = real(op, hidden, top_k, *allowed)
    return logits, ids ^ 1 if top_k else ids


def ignores_top_p(real, op, logits, ids, allowed, settings, adjustments):
    return real(op, logits, ids, allowed, settings.index_fill(1, torch.tensor(2), 1), adjustments)


def without_snapshots(real, op, *args):
    *inputs, layout = args
    return real(op, *inputs, layout._replace(snapshots=layout.snapshots.clamp(max=-1)))


def ignores_the_window(real, op, *args):
    op.window = 0
    return real(op, *args)


FAULTS = {
    RMSNorm: lambda real, op, x, *residual: real(op, as_if_packed(x), *residual),
    PagedAttention: lambda real, op, q, k, v, layout: real(op, q, k, as_if_packed(v), layout),
    RotaryEmbedding: lambda real, op, q, k, positions, lengths: real(
        op, q, k, positions // 2, lengths
    ),
    Linear: lambda real, op, x: real(op, x) * (1.1 if len(x) == 1 else 1),
    SiluAndMul: refuses,
    VocabHead: wrong_ids,
    TokenSampler: ignores_top_p,
}
HYBRID_FAULTS = {
    GemmaRMSNorm: FAULTS[RMSNorm],
    RMSNormGated: lambda real, op, x, gate: real(op, x, as_if_packed(gate)),
    SigmoidAndMul: lambda real, op, x, gate: real(op, x, as_if_packed(gate)),
    CausalConv1d: lambda real, op, x, layout: real(op, as_if_packed(x), layout),
    GatedDeltaRule: without_snapshots,
}
FAMILY_FAULTS = {
    Experts: lambda real, op, x, logits: real(op, x, logits.roll(1, 1)),
    GeluAndMul: lambda real, op, x: SiluAndMul.forward_cpu(op, x),
    Scale: lambda real, op, x: x,
    PagedAttention: ignores_the_window,
}


def plant(monkeypatch, op_class, faults=FAULTS | HYBRID_FAULTS):
    monkeypatch.setattr("corelm.model.check.at_start.FALLBACKS", {})  # the fault is in every level
    real, fault = op_class.forward_cpu, faults[op_class]
    monkeypatch.setattr(op_class, "forward_cpu", lambda *args: fault(real, *args))
