"""Loads a head beside the served model, or takes it from the prepared weights."""

from copy import copy
from dataclasses import replace

import torch

from corelm.model.check.at_start import check_replay
from corelm.model.drafters.base import DraftHead
from corelm.model.drafters.clusters import ClusteredTable
from corelm.model.layers import CausalLM
from corelm.model.load.loader import Loader
from corelm.model.load.memory import NO_CACHES, allocate_cache
from corelm.model.load.plan import ModelPlan
from corelm.model.load.quantizing import unquantized
from corelm.model.restore import weight_inputs
from corelm.ops.custom_op import CustomOp
from corelm.ops.formats.weight import Weight
from corelm.ops.rotary import RotaryEmbedding
from corelm.ops.runtime.memory import release_freed_memory


@torch.inference_mode()
def start_head(
    plan: ModelPlan, served: ModelPlan, model: CausalLM, rounds_table: bool
) -> DraftHead:
    """With `rounds_table` it has a quantized copy of the model's vocabulary head."""
    plan = _with_checked_ops(replace(plan, cache=NO_CACHES), served, model)
    head = plan.prepared.remember("weights", lambda *_: _load(plan), *weight_inputs(plan))
    for op in head.walk():
        if isinstance(op, RotaryEmbedding):
            op.rope = op.rope.up_to(served.cache.max_len)
            op.load()
    for op in head.own_caches():
        balance = op.cache.balance
        allocate_cache(op, served.cache, plan.kv_dtype)
        op.cache.balance = balance
    if not head.has_vocabulary:
        head.lm_head = copy(model.lm_head)
        head.lm_head.rescoring = plan.ops.rescoring
    if rounds_table:
        inputs = *weight_inputs(plan), *weight_inputs(served)
        head.lm_head.load(
            plan.prepared.remember("table", lambda *_: _round_table(plan, served, head), *inputs)
        )
    head.attach(model)
    _join_prefix_cache(head, plan, model)
    head.replays = not head.clusters and check_replay(head, served.cache.max_len)
    release_freed_memory()
    return head


def _join_prefix_cache(head: DraftHead, plan: ModelPlan, model: CausalLM) -> None:
    """The cache on disk keeps every cache below the model, in files that their paths name."""
    contents = [(size, sample) for _, size, _, _, sample in plan.source.stamps]
    for op in head.own_caches():
        op.path = f"head {contents, plan.quantization, plan.kv_dtype}.{op.path}"
    vars(model)["head_caches"] = head.own_caches()


def _with_checked_ops(plan: ModelPlan, served: ModelPlan, model: CausalLM) -> ModelPlan:
    """It uses no kernel that has failed the served model's check."""
    ops = (op for op in model.walk() if isinstance(op, CustomOp))
    wrong = {op.name for op in ops if op.kernel_runs_under(served.ops) and not op.uses_kernel}
    level = model.lm_head.kernels.level
    return replace(plan, ops=replace(plan.ops, isa=level).without(*sorted(wrong)))


def _load(plan: ModelPlan) -> DraftHead:
    """With empty caches and rotary tables, whose sizes follow free memory."""
    head, loader = plan.declare(), Loader(plan)
    assert isinstance(head, DraftHead)
    for layer in head.children():
        if layer in head.layers:
            loader.load_decoder_layer(layer)
        else:
            loader.bind(layer)
            loader.quantizer.input_sizes = {head.projection: None}
            loader.prepare(layer)
    if head.clusters:
        table = unquantized(head.lm_head.weight)
        head.lm_head.load(ClusteredTable(plan.source, table, *head.clusters))
    elif head.has_vocabulary:
        head.lm_head.load(_as_head(plan, head, head.lm_head.weight))
    plan.source.refuse_leftovers()
    plan.source.close()
    return head


def _round_table(plan: ModelPlan, served: ModelPlan, head: DraftHead) -> Weight:
    return _as_head(plan, head, Loader(served).read_tables(served.declare())[-1])


def _as_head(plan: ModelPlan, head: DraftHead, table: Weight) -> Weight:
    rounded = Loader(plan).quantizer.round_head(head.lm_head, table, head.norm)
    return rounded.as_head(head.lm_head.kernels) if head.lm_head.uses_kernel else rounded
