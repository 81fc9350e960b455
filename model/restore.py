"""Takes the checks, the weights and the compiled code of an earlier start, or makes them anew."""

import logging
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from corelm.configs.ops import OpConfig
from corelm.model.layers import CausalLM, Stream
from corelm.model.load.loader import Loader, load_model
from corelm.model.load.memory import allocate_cache
from corelm.model.load.plan import ModelPlan
from corelm.model.prepared.identity import boot_id
from corelm.model.run.compile import CodeMismatchError, compile_layers, load_layers
from corelm.ops.layer import KVSpec, Layer
from corelm.ops.per_layer import MappedEmbedding

logger = logging.getLogger(__name__)

State = dict[str, Any]  # the attributes that loading gave a layer


def weight_inputs(plan: ModelPlan) -> tuple[Any, ...]:
    """All that a loaded model depends on, but for the sizes of its caches."""
    formats = plan.dtype, plan.quantization, plan.kv_dtype
    return plan.source.stamps, plan.source.config, plan.config, *formats, plan.ops


def check_or_recall(plan: ModelPlan, sound_ops: Callable[[ModelPlan], OpConfig]) -> OpConfig:
    """Kernels that have passed need no check until the machine, the threads or the model change."""
    started, machine = time.perf_counter(), (boot_id(), torch.cpu.get_capabilities())
    inputs = *weight_inputs(plan), machine, torch.get_num_threads()
    if plan.prepared.recall("check", *inputs):
        logger.info("Kernels checked against native forms at an earlier start on this CPU.")
        return plan.ops
    if (ops := sound_ops(plan)) == plan.ops:
        plan.prepared.keep("check", True, *inputs)
    logger.info("Kernels checked against native forms in %.2f s.", time.perf_counter() - started)
    return ops


def load_or_restore(plan: ModelPlan) -> CausalLM:
    model, inputs = plan.declare(), weight_inputs(plan)
    if states := plan.prepared.recall("weights", *inputs):
        logger.info("Using the prepared weights in %s.", plan.prepared.folder)
        for layer in model.walk():
            _restore(layer, states[layer.path], plan)
        return model
    declared = {layer: dict(vars(layer)) for layer in model.walk()}
    load_model(plan, model)
    states = {layer.path: _state(layer, before) for layer, before in declared.items()}
    plan.prepared.keep("weights", states, *inputs)
    return model


def compiled_layers(model: CausalLM, plan: ModelPlan) -> Callable[..., Stream]:
    inputs = sys.version, torch.cpu.get_capabilities()  # the code itself knows which layers it fits
    if code := plan.prepared.recall("code", *inputs):
        with suppress(CodeMismatchError):
            return load_layers(model, code)
    plan.prepared.keep("code", code := compile_layers(model), *inputs)
    return load_layers(model, code)


def _has_weights(layer: Layer) -> bool:
    """Any other is loaded afresh: RoPE's table, for one, depends on the context's length."""
    return bool(layer.parameters or layer.sparse_weights) and not isinstance(layer, MappedEmbedding)


def _state(layer: Layer, declared: State) -> State:
    loaded = vars(layer) if _has_weights(layer) else {}
    state = {k: v for k, v in loaded.items() if k not in declared or v is not declared[k]}
    state.pop("cache", None)
    if isinstance(layer.cache_spec, KVSpec):
        state["cache"] = layer.cache.balance
    return state


def _restore(layer: Layer, state: State, plan: ModelPlan) -> None:
    balance = state.pop("cache", None)
    if _has_weights(layer):
        vars(layer).update(state)
    elif isinstance(layer, MappedEmbedding):
        Loader(plan).bind(layer)
    else:
        layer.load()
    allocate_cache(layer, plan.cache, plan.kv_dtype)
    if balance is not None and len(balance):
        layer.cache.balance = balance
