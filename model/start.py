"""From a plan to a checked, warm model."""

import logging
from dataclasses import replace

import torch

from corelm.model.check.at_start import check_replay, sound_ops
from corelm.model.layers import CausalLM, LayerStack
from corelm.model.load.plan import ModelPlan
from corelm.model.restore import check_or_recall, compiled_layers, load_or_restore
from corelm.model.run.compile import can_compile
from corelm.ops.custom_op import CustomOp
from corelm.ops.runtime.memory import release_freed_memory

logger = logging.getLogger(__name__)


@torch.inference_mode()
def start_model(plan: ModelPlan) -> CausalLM:
    return start_unchecked(replace(plan, ops=check_or_recall(plan, sound_ops)))


def start_unchecked(plan: ModelPlan) -> CausalLM:
    if plan.ops.compiled and not can_compile(plan.declare()):
        plan = replace(plan, ops=replace(plan.ops, compiled=False))
    model = load_or_restore(plan)
    if plan.ops.compiled:
        model.stack = LayerStack(model.layers, compiled_layers(model, plan))
    model.replays = check_replay(model, plan.cache.max_len)
    _log_dispatch(model, plan)
    release_freed_memory()
    return model


def _log_dispatch(model: CausalLM, plan: ModelPlan) -> None:
    runners: dict[str, set[str]] = {}
    for op in model.walk():
        if isinstance(op, CustomOp):
            in_graph = plan.ops.compiled and op.path.startswith("layers.")
            native = "Inductor" if in_graph else "native torch"
            runners.setdefault(f"C++ {plan.ops.isa}" if op.uses_kernel else native, set()).add(
                op.name
            )
    mode = "torch.compile" if plan.ops.compiled else "eager"
    replay = "on" if model.replays else "off"
    logger.info("Mode: %s. Threads: %d. Step replay: %s.", mode, torch.get_num_threads(), replay)
    for runner, names in sorted(runners.items()):
        logger.info("%s: %s", runner, ", ".join(sorted(names)))
