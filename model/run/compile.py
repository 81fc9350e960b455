"""Compiled mode: turns a model's decoder layers into plain data, and runs them from that data.

Only `compile_layers` imports Dynamo and Inductor, which takes seconds, and needs a compiler.
The form of Inductor's code is no public interface, so pyproject.toml admits only the tested torch.
"""

import logging
import math
import os
import shutil
from collections.abc import Callable
from functools import cache
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_loader
from typing import Any, TypedDict

import torch
from torch import Tensor

from corelm.configs.errors import StartError, first_line
from corelm.model.layers import ALL_ROWS, CausalLM, Rows, Stream
from corelm.model.run.structure import Structure
from corelm.ops.custom_op import CustomOp
from corelm.ops.layer import Layer
from corelm.ops.layout import BatchLayout
from corelm.ops.runtime.kernels import load_kernels
from corelm.ops.runtime.tape import taped, taped_allocator

logger = logging.getLogger(__name__)

Constant = tuple[str, tuple[int, ...], list[Any]]  # a tensor's dtype, shape and values
_guards: Any = torch._C._dynamo.guards  # part of torch's C++ library

# What Inductor's code may use, beside its own kernels and constants.
NAMESPACE = {
    "torch": torch,
    "aten": torch.ops.aten,
    "extern_kernels": torch,
    "device": torch.device,
    "math": math,
    "inf": math.inf,
    "nan": math.nan,
    "assert_alignment": _guards.assert_alignment,
    "assert_size_stride": _guards.assert_size_stride,
    "reinterpret_tensor": _guards._reinterpret_tensor,
    "empty_strided_cpu": taped_allocator(_guards._empty_strided_cpu),
    "load_kernels": load_kernels,
}


class Graph(TypedDict):
    source: str  # defines run(tensors, x, residual, layout), for the `tensors` of a Structure
    libraries: dict[str, bytes]  # Inductor's kernels, by their names in the source
    constants: dict[str, Constant]


# By the digest of a Structure: its graph, or the reason why it has none.
Code = dict[str, Graph | str]


class CodeMismatchError(Exception):
    """The code was compiled for another model."""


def can_compile(model: CausalLM) -> bool:
    """A native form that loops over sequences or over experts cannot be compiled."""
    for op in model.walk():
        if isinstance(op, CustomOp) and (op.cache_spec or op.sparse_weights) and not op.uses_kernel:
            logger.warning("Native %s cannot be compiled, so the model runs eagerly.", op.name)
            return False
    return True


def compile_layers(model: CausalLM) -> Code:
    """The code serves any batch, any size of cache and any number of threads."""
    if not shutil.which(os.environ.get("CXX", "g++")):
        raise StartError("torch.compile needs a C++ compiler: install g++ or use --enforce-eager")
    logger.info("Compiling the model's layers, which can take a minute. --enforce-eager skips it.")
    layers = {Structure(layer).digest: layer for layer in model.layers}
    try:
        from corelm.model.run.trace import trace_layers

        return trace_layers(layers, model.lm_head.hidden_size)
    except Exception as error:  # a full disk or a broken compiler, by many names
        raise StartError(
            f"torch.compile failed ({first_line(error)}): use --enforce-eager, or set "
            "TORCHINDUCTOR_CACHE_DIR to a folder with room"
        ) from error


def load_layers(model: CausalLM, code: Code) -> Callable[..., Stream]:
    """A function that runs any of its decoder layers, on the tensors that they hold now."""
    structures = {layer: Structure(layer) for layer in model.layers}
    functions: dict[str, Callable[..., Stream] | None] = {}
    for layer, structure in structures.items():
        if structure.digest not in code:
            raise CodeMismatchError(f"no graph fits {layer.path}")
        if structure.digest not in functions:
            functions[structure.digest] = _load_graph(layer, code[structure.digest])
    bound = {layer: (functions[own.digest], own.tensors) for layer, own in structures.items()}

    def run_layer(
        layer: Layer, x: Tensor, residual: Tensor, layout: BatchLayout, rows: Rows = ALL_ROWS
    ) -> Stream:
        run, tensors = bound[layer]
        if run is None:
            return layer.forward(x, residual, layout, rows)
        if not x.dtype == residual.dtype == torch.float32:  # the graph itself checks only shapes
            raise TypeError(f"{layer.path} takes float32, not {x.dtype} and {residual.dtype}")
        x, residual = run(tensors, x.contiguous(), residual.contiguous(), layout)
        return (x, residual) if rows is ALL_ROWS else (x[rows], residual[rows])

    return run_layer


def _load_graph(layer: Layer, graph: Graph | str) -> Callable[..., Stream] | None:
    if isinstance(graph, str):
        logger.warning(
            "%s and the layers like it cannot be compiled, so they run eagerly: %s. "
            "--enforce-eager may be faster.",
            layer.path,
            graph,
        )
        return None
    names: dict[str, Any] = dict(NAMESPACE)
    for name, library in graph["libraries"].items():
        names[name] = taped(_load_kernel(library))
    for name, (dtype, shape, values) in graph["constants"].items():
        names[name] = torch.tensor(values, dtype=getattr(torch, dtype)).view(shape)
    exec(compile(graph["source"], "<compiled layer>", "exec"), names)
    return names["run"]


@cache
def _load_kernel(library: bytes) -> Any:
    """Its file stays open: dlopen knows a library by its path, which another file would reuse."""
    descriptor = os.memfd_create("inductor_kernel")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(library)
    address = _guards._torchinductor_pyobject_tensor_data_ptr
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(address)  # the library reads it
    loader = ExtensionFileLoader(f"inductor_{descriptor}.kernel", f"/proc/self/fd/{descriptor}")
    spec = spec_from_loader(loader.name, loader)
    assert spec
    return module_from_spec(spec).kernel
