"""The one place where torch.compile is applied. It keeps the code that Inductor generates."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import SymInt, Tensor
from torch._dynamo.exc import InternalTorchDynamoError, Unsupported, UserError
from torch._functorch import config as autograd_config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.runtime.cache_dir_utils import cache_dir, temporary_cache_dir

from corelm.configs.errors import first_line
from corelm.configs.model import Rope
from corelm.model.layers import Stream
from corelm.model.run.compile import NAMESPACE, Code, Constant, Graph
from corelm.model.run.example import example_layout
from corelm.model.run.structure import Structure
from corelm.ops.layer import Layer
from corelm.ops.layout import BatchLayout

EXAMPLE_TOKENS = 32  # decides which of Inductor's loops use threads
OPTIONS = {"cpp.dynamic_threads": True}  # the number of threads may change between steps
OUR_KERNEL = re.compile(r"torch\.ops\.corelm_(\w+)\.(\w+)\.default\(")

TOKENS, SEQUENCES = sympy.symbols("tokens sequences", integer=True, positive=True)
FIRST_SIZES = {  # of a step's tensors
    "x": TOKENS,
    "residual": TOKENS,
    "layout.positions": TOKENS,
    "layout.starts": SEQUENCES + 1,
    "layout.block_tables": SEQUENCES,
    "layout.slots": SEQUENCES,
    "layout.snapshots": TOKENS,
    "layout.text_lengths": TOKENS,
    "layout.token_inputs": TOKENS,
}


class UntraceableError(Exception):
    """One graph cannot stand for the layer."""


@torch.inference_mode()
def trace_layers(layers: dict[str, Layer], hidden_size: int) -> Code:
    shape_config: Any = import_module("torch.fx.experimental._config")
    code: Code = {}
    with (
        _borrowed_cache(),
        shape_config.patch(backed_size_oblivious=True, use_duck_shape=False),  # a size may be 1 too
        autograd_config.patch(enable_autograd_cache=False),  # a hit would bypass the Capture
        torch._dynamo.config.patch(side_effect_replay_policy="error"),
    ):
        for digest, layer in layers.items():
            try:
                code[digest] = _trace(layer, hidden_size)
            except UntraceableError as error:
                code[digest] = str(error)
    return code


@contextmanager
def _borrowed_cache() -> Iterator[None]:
    """Takes Inductor's cache away, and puts it back only after a success.

    A killed compiler leaves its library cut short, and loading that would end in SIGBUS.
    """
    shared = Path(cache_dir(), "corelm")
    with TemporaryDirectory(prefix="corelm-", dir=shared.parent) as folder:
        own = Path(folder, "cache")
        with suppress(FileNotFoundError):
            shared.rename(own)
        with temporary_cache_dir(str(own)):
            yield
        with suppress(OSError):  # another start has put its own there
            own.rename(shared)


class Capture:
    """A backend for torch.compile: Inductor, with notes on its one graph and that graph's call."""

    compiled: Any = None

    def __call__(self, module: Any, inputs: Any) -> Any:
        context: Any = torch._guards.TracingContext.get()
        self.shapes = context.fake_mode.shape_env
        return compile_fx(module, inputs, self._compile, OPTIONS)

    def _compile(self, module: Any, inputs: Any, **options: Any) -> Any:
        self.symbolic_args = list(inputs)
        # A hit in Inductor's cache brings the guards of whichever trace stored it.
        guards = str([guard.expr for guard in self.shapes.guards])
        with import_module("torch.compiler.config").patch(cache_key_tag=guards):
            self.compiled = compile_fx_inner(module, inputs, **options)
        self.call, self.compiled.current_callable = self.compiled.current_callable, self._call
        return self.compiled

    def _call(self, args: list[Any]) -> Any:
        self.args = list(args)
        self.results = self.call(args)
        return self.results

    def drop_guards(self, guards: Any) -> list[bool]:
        """A Structure takes their place, unless they cover a setting that it leaves out."""
        self.reads_unchecked = any(
            guard.name.endswith(".path") or isinstance(guard.value, Rope)
            for guard in guards
            if not guard.is_global
        )
        return [False] * len(guards)


def _forward(layer: Layer, x: Tensor, residual: Tensor, layout: BatchLayout) -> Stream:
    return layer.forward(x, residual, layout)


def _trace(layer: Layer, hidden_size: int) -> Graph:
    structure = Structure(layer)
    layout = example_layout(layer, EXAMPLE_TOKENS)
    x, residual = (torch.zeros(EXAMPLE_TOKENS, hidden_size) for _ in range(2))
    inputs = {"x": x, "residual": residual}
    inputs |= {f"layout.{field}": tensor for field, tensor in layout._asdict().items()}
    for tensor in inputs.values():
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    torch._dynamo.maybe_mark_dynamic(layout.block_tables, 1)
    for index, tensor in enumerate(structure.tensors):
        torch._dynamo.maybe_mark_dynamic(tensor, list(structure.dynamic_axes[index]))
        inputs[f"tensors[{index}]"] = tensor
    capture, results = _run_compiled(layer, x, residual, layout)
    names = {id(tensor): name for name, tensor in inputs.items()}
    _require_every_size(capture, names)
    return _graph(capture, names, results)


def _run_compiled(*args: Any) -> tuple[Capture, Stream]:
    capture = Capture()
    options: Any = {"guard_filter_fn": capture.drop_guards}
    run = torch.compile(_forward, fullgraph=True, dynamic=False, backend=capture, options=options)
    try:
        results = run(*args)
    except (Unsupported, UserError) as error:
        raise UntraceableError(f"the graph breaks ({first_line(error)})") from error
    except InternalTorchDynamoError as error:
        if "side effects" not in str(error):
            raise
        raise UntraceableError("`forward` changes a Python object") from error
    finally:
        torch._C._dynamo.eval_frame.reset_code(_forward.__code__)
    if capture.compiled is None:
        raise UntraceableError("`forward` computes nothing")
    if capture.reads_unchecked:
        raise UntraceableError("`forward` reads a layer's path, or a Rope")
    return capture, results


def _dynamic_sizes(capture: Capture, names: dict[int, str]) -> Iterator[tuple[str, int, Any]]:
    """The name of an input, one of its dynamic axes, and torch's node for that size."""
    for real, symbolic in zip(capture.args, capture.symbolic_args, strict=True):
        if id(real) in names:
            for axis, size in enumerate(symbolic.shape):
                if isinstance(size, SymInt):
                    yield names[id(real)], axis, size.node


def _require_every_size(capture: Capture, names: dict[int, str]) -> None:
    """What tracing assumed of the dynamic sizes must be true whenever they are 1 or more."""
    meanings = {}
    for name, axis, node in _dynamic_sizes(capture, names):
        any_size = sympy.Symbol(f"{name}.shape[{axis}]", integer=True, positive=True)
        meanings[node._expr] = FIRST_SIZES.get(name, any_size) if axis == 0 else any_size
    for guard in capture.shapes.guards:
        if (condition := guard.expr.xreplace(meanings)) != sympy.true:
            raise UntraceableError(f"its graph holds only if {condition}")


def _graph(capture: Capture, names: dict[int, str], results: Stream) -> Graph:
    """Inductor's `call`, and a function `run` that arranges its arguments and results."""
    sizes = {
        node.expr: f"{name}.shape[{axis}]" for name, axis, node in _dynamic_sizes(capture, names)
    }
    graph, args = _inductor_graph(capture), []
    for real, symbolic in zip(capture.args, capture.symbolic_args, strict=True):
        if id(real) in names:
            args.append(names[id(real)])
        elif isinstance(symbolic, SymInt) and symbolic.node.expr in sizes:
            args.append(sizes[symbolic.node.expr])
        elif isinstance(real, Tensor) and not real.numel():
            args.append(f"empty_{len(args)}")
            graph["constants"][args[-1]] = _constant(real)
        else:
            raise UntraceableError("`forward` reads a tensor that is no attribute of the layer")
    names = names | {id(result): f"results[{i}]" for i, result in enumerate(capture.results)}
    if any(id(result) not in names for result in results):
        raise UntraceableError("`forward` returns a view of another tensor")
    graph["source"] += (
        "\ndef run(tensors, x, residual, layout):\n"
        f"    results = call(None, [{', '.join(args)}])\n"
        f"    return {', '.join(names[id(result)] for result in results)}\n"
    )
    return graph


def _inductor_graph(capture: Capture) -> Graph:
    source = textwrap.dedent(inspect.getsource(capture.call))
    source = OUR_KERNEL.sub(r'load_kernels("\1", False).\2(', source)  # not through the dispatcher
    graph = Graph(source=source, libraries={}, constants={})
    for name, value in inspect.getclosurevars(capture.call).globals.items():
        if name.startswith("cpp_fused"):
            # An earlier model may have loaded it, from where the cache was then.
            library = Path(cache_dir(), *Path(value.__self__.__file__).parts[-2:])
            graph["libraries"][name] = library.read_bytes()
        elif isinstance(value, Tensor) and value.is_contiguous():
            graph["constants"][name] = _constant(value)
        elif name not in NAMESPACE:
            raise UntraceableError(f"Inductor's code needs {name}")
    return graph


def _constant(tensor: Tensor) -> Constant:
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.flatten().tolist()
