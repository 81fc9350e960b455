"""The one place where torch.compile is applied."""

import logging
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from corelm.configs.errors import StartError, first_line
from corelm.model.layers import ALL_ROWS, CausalLM, Rows, Stream
from corelm.model.run.batch import Chunk, flatten
from corelm.model.run.compile_cache import cache_folder, remove_cut_libraries
from corelm.ops.layer import Layer
from corelm.ops.layout import BatchLayout
from corelm.ops.runtime.tape import taped, taped_allocator

logger = logging.getLogger(__name__)

EXAMPLE_TOKENS = 32


def compile_layers(model: CausalLM) -> Callable[..., Stream]:
    """A function that runs any of its decoder layers, for a batch of any size."""
    logger.info("Compiling. This is cached; --enforce-eager skips it.")
    try:
        remove_cut_libraries()
        run_layer = _compile(model)
    except Exception as error:  # a full disk, a damaged cache or a broken compiler, by many names
        raise StartError(
            f"torch.compile failed ({first_line(error)}): use --enforce-eager, delete "
            f"{cache_folder()}, or set TORCHINDUCTOR_CACHE_DIR to a folder with room"
        ) from error
    return run_layer


def _forward(layer: Layer, x: Tensor, residual: Tensor, layout: BatchLayout) -> Stream:
    return layer.forward(x, residual, layout)


def _compile(model: CausalLM) -> Callable[..., Stream]:
    """Weights and cache are inputs, so a layer's graph serves all layers of its structure."""
    shapes: Any = import_module("torch.fx.experimental._config")  # slow to import

    # The number of threads may change between steps. One graph serves them all.
    options = {
        "cpp.dynamic_threads": True,
        "guard_filter_fn": lambda guards: [g.guard_type != "GLOBAL_STATE" for g in guards],
    }
    settings: dict[str, Any] = {"dynamic": False, "isolate_recompiles": True, "options": options}
    graph = torch.compile(_forward, **settings)
    # A step that none of these graphs fits compiles another, which a tape must see too.
    callbacks: Any = import_module("torch._dynamo.callback").callback_handler
    if _tape_generated_code not in callbacks.end_callbacks:
        callbacks.register_end_callback(_tape_generated_code)

    def run_layer(
        layer: Layer, x: Tensor, residual: Tensor, layout: BatchLayout, rows: Rows = ALL_ROWS
    ) -> Stream:
        x, residual = graph(layer, x, residual, layout)
        return (x, residual) if rows is ALL_ROWS else (x[rows], residual[rows])

    # The example's size decides which of Inductor's loops use threads.
    _, layout, _ = flatten([Chunk([0], 0, [0, 0], 0)] * EXAMPLE_TOKENS)
    x, residual = (torch.zeros(EXAMPLE_TOKENS, model.lm_head.hidden_size) for _ in range(2))
    for tensor in (x, residual, *layout):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    torch._dynamo.maybe_mark_dynamic(layout.block_tables, 1)
    with shapes.patch(backed_size_oblivious=True, use_duck_shape=False):  # a size may be 1 too
        for layer in model.distinct_layers():
            run_layer(layer, x, residual, layout)
    return run_layer


def _tape_generated_code(_: object) -> None:
    """Lets a tape see Inductor's kernels, by wrapping them in the modules that it generated.

    Their names are no public interface, so pyproject.toml admits only the torch that is tested.
    Should they change all the same, the check at start switches replay off.
    """
    for name, module in list(sys.modules.items()):
        if name.startswith("torch._inductor.runtime.compile_tasks."):
            names = vars(module)
            if "is_taped" in names:  # by an earlier model
                continue
            names["is_taped"] = True
            for kernel in [key for key in names if key.startswith("cpp_fused")]:
                names[kernel] = taped(names[kernel])
            if "empty_strided_cpu" in names:
                names["empty_strided_cpu"] = taped_allocator(names["empty_strided_cpu"])
