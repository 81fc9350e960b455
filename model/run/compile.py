"""The one place where torch.compile is applied."""

import os
import shutil
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from corelm.configs.errors import StartError
from corelm.model.layers import Decoder, DecoderLayer
from corelm.model.run.batch import Chunk, flatten
from corelm.ops import BatchLayout
from corelm.ops.runtime.tape import taped, taped_allocator

EXAMPLE_TOKENS = 32


def require_compiler() -> None:
    if not shutil.which(os.environ.get("CXX", "g++")):
        raise StartError("torch.compile needs a C++ compiler: install g++ or use --enforce-eager")


def compile_layers(decoder: Decoder, examples: Iterable[int]) -> None:
    """Weights and cache are inputs, so an example layer's graph serves all layers of its kind."""
    shapes: Any = import_module("torch.fx.experimental._config")  # slow to import

    # The number of threads may change between steps. One graph serves them all.
    options = {
        "cpp.dynamic_threads": True,
        "guard_filter_fn": lambda guards: [g.guard_type != "GLOBAL_STATE" for g in guards],
    }
    settings: dict[str, Any] = {"dynamic": False, "isolate_recompiles": True, "options": options}
    graph = torch.compile(DecoderLayer.forward, **settings)

    def run_layer(
        layer: DecoderLayer, x: Tensor, residual: Tensor, layout: BatchLayout, rows: Any = None
    ) -> tuple[Tensor, Tensor]:
        x, residual = graph(layer, x, residual, layout)
        return (x, residual) if rows is None else (x[rows], residual[rows])

    # The example's size decides which of Inductor's loops use threads.
    _, layout, _ = flatten([Chunk([0], 0, [0, 0], 0)] * EXAMPLE_TOKENS)
    x, residual = (torch.zeros(EXAMPLE_TOKENS, decoder.lm_head.hidden_size) for _ in range(2))
    for tensor in (x, residual, *layout):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    torch._dynamo.maybe_mark_dynamic(layout.block_tables, 1)
    with shapes.patch(backed_size_oblivious=True, use_duck_shape=False):  # a size may be 1 too
        for index in examples:
            run_layer(decoder.layers[index], x, residual, layout)
    decoder.stack.run_layer = run_layer
    _tape_generated_code()


def _tape_generated_code() -> None:
    """Lets a tape see Inductor's kernels. Should its names change, the check of replays fails."""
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
