"""The source and the format of docs/extending.md, registered as it says."""

import re
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
from safetensors.torch import load_file

from corelm.configs.quantization import QUANTIZATIONS, Quantization
from corelm.model import sources
from tests.checkpoints import eager, essence, logprob_errors, passes_check, write_tiny

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text()


def add_module(monkeypatch, name, title):
    """Returns the row that registers it."""
    section = PAGE.split(f"## {title}")[1]
    monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
    exec(re.search(r"(?s)```python(.*?)```", section)[1], vars(module))
    return re.search(r"Then add `(.*?)`", section)[1]


def test_a_new_source(tiny, tiny_copy, monkeypatch):
    row = add_module(monkeypatch, "corelm.model.sources.npz", "Adding a source")
    monkeypatch.setattr(sources, "SOURCES", (eval(row), *sources.SOURCES))
    weights = load_file(path := tiny_copy / "model.safetensors")
    np.savez(tiny_copy / "weights.npz", **{k: v.float().numpy() for k, v in weights.items()})
    path.unlink()
    assert essence(eager(tiny_copy).generate("Hi")) == essence(
        eager(tiny, dtype="float32").generate("Hi")
    )
    assert passes_check(tiny_copy)


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_moe"])
def test_a_new_format(tmp_path, monkeypatch, model_type):
    row = add_module(monkeypatch, "corelm.ops.formats.half", "Adding a format")
    monkeypatch.setitem(
        QUANTIZATIONS, *eval(f"{{{row}}}", {"Quantization": Quantization}).popitem()
    )
    folder = write_tiny(tmp_path / "model", model_type)
    for _ in ("cold", "warm"):
        llm = eager(folder, quantization="half", cache_dir=tmp_path / "cache")
        errors, of_bfloat16 = logprob_errors(llm, folder)
        assert errors.mean() < of_bfloat16.mean()
        llm._engine.prepared.finish()
