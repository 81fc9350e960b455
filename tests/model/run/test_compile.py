import os
import pickle
import subprocess
import sys
from copy import copy
from pathlib import Path

import pytest
import torch

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import StartError
from corelm.configs.model import Rope
from corelm.model.layers import ALL_ROWS, LayerStack
from corelm.model.load.loader import load_model
from corelm.model.load.plan import plan_model
from corelm.model.run.batch import Chunk, flatten
from corelm.model.run.compile import CodeMismatchError, compile_layers, load_layers
from corelm.model.run.structure import Structure
from corelm.ops.layer import Layer

STEPS = [
    [Chunk(range(40), 0, [0, 1], 40), Chunk([7, 8], 0, [2], 2)],
    [Chunk([9], 2, [2], 1)],  # one token, one sequence and one block
]
WARM_START = """
import os, pickle, sys, torch
from corelm.model.check.at_start import check_replay
from tests.model.run.test_compile import hidden_states, loaded

torch.set_num_threads(3)
model = loaded(sys.argv[1], max_model_len=90, max_num_seqs=1)
os.environ["PATH"] = ""
code, expected = pickle.load(sys.stdin.buffer)
assert hidden_states(model, code) == expected and check_replay(model, 90)
assert not {"torch._dynamo", "torch._inductor", "sympy"} & sys.modules.keys()
"""
GLOBAL_TENSOR = torch.full([48], 2.0)


@pytest.fixture(autouse=True)
def inference_mode():
    with torch.inference_mode():
        yield


def loaded(folder, **settings):
    settings = {"model": str(folder), "max_model_len": 256} | settings
    return load_model(plan_model(EngineConfig(**settings)))


def hidden_states(model, code):
    model.stack = LayerStack(model.layers, load_layers(model, code))
    return [model(*flatten(step)).numpy().tobytes() for step in STEPS]


@pytest.fixture(scope="module")
def model(tiny):
    return loaded(tiny)


@pytest.fixture(scope="module")
def code(model):
    return compile_layers(model)


def test_a_new_process_runs_the_code_with_other_sizes_and_no_compiler(tiny, model, code, tmp_path):
    [graph] = code.values()
    assert graph["libraries"]
    subprocess.run(
        [sys.executable, "-c", WARM_START, tiny],
        input=pickle.dumps((code, hidden_states(model, code))),
        env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)},
        check=True,
    )
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "settings",
    [
        {"quantization": "int8"},
        {"kv_cache_dtype": "int8"},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"compilation_config": {"custom_ops": ["+rms_norm"]}},
    ],
)
def test_code_for_another_model_is_refused(tiny, code, settings):
    with pytest.raises(CodeMismatchError, match=r"layers\.0"):
        load_layers(loaded(tiny, **settings), code)


class Custom(Layer):
    def __init__(self, function=None, **attributes):
        self.function = function
        vars(self).update(attributes)

    def forward(self, x, residual, layout, rows=ALL_ROWS):
        return self.function(self, x)[rows], residual[rows]


def test_layers_that_differ_in_more_than_values_have_other_structures():
    def times(factor):
        return lambda _, x: x * factor

    a, b = torch.zeros(2, 2), torch.ones(2, 2)
    others = [a, b.T, b.double(), b[:1], b[:0], 1, 1.0, [1], None, times(2), times(3)]
    digests = [Structure(Custom(a=a, b=other)).digest for other in [b, *others]]
    assert len(set(digests)) == len(digests)
    assert Structure(Custom(a=b, b=a, path="layers.1")).digest == digests[0]


def breaks(_, x):
    torch._dynamo.graph_break()
    return x * 2


def counts(layer, x):
    layer.calls += 1
    return x * 2


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (breaks, "the graph breaks"),
        (counts, "changes a Python object"),
        (lambda _, x: x * (2 if len(x) > 1 else 3), "holds only if tokens > 1"),
        (lambda layer, x: x * (3 if layer.path else 2), "reads a layer's path"),
        (lambda layer, x: x * layer.rope.max_positions, "or a Rope"),
        (lambda _, x: x * GLOBAL_TENSOR, "no attribute of the layer"),
    ],
)
def test_a_layer_that_no_one_graph_can_stand_for_runs_eagerly(model, caplog, function, reason):
    model, layer = copy(model), Custom(function, calls=0, path="layers.0", rope=Rope((), 1, 8))
    model.layers = [layer]
    run_layer, x = load_layers(model, compile_layers(model)), torch.randn(1, 48)
    assert "run eagerly" in caplog.text and reason in caplog.text
    assert torch.equal(run_layer(layer, x, x, flatten(STEPS[1])[1])[0], function(layer, x))


def test_what_a_failed_compile_wrote_is_never_used_again(model, tmp_path, monkeypatch):
    def write(*_):
        folder = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])
        seen.append([path.name for path in folder.glob("*")])
        assert not (tmp_path / "corelm").exists(), "a kill would leave it to the next start"
        (folder / f"library{len(seen)}").mkdir(parents=True)
        if len(seen) == 2:
            raise OSError("No space left")

    seen = []
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("corelm.model.run.trace._trace", write)
    compile_layers(model)
    with pytest.raises(StartError, match=r"No space left.*--enforce-eager"):
        compile_layers(model)
    compile_layers(model)
    assert seen == [[], ["library1"], []]
