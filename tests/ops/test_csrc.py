"""The structure of the C++ sources: includes go one way, and schemas follow from signatures."""

import re
from pathlib import Path

from corelm.ops.runtime.kernels import load_kernels
from corelm.ops.runtime.opaque_ops import torch_schema

CSRC = Path("ops/csrc").resolve()
# Every folder may include from itself, the root and isa/. These may include from others too.
MAY_ALSO_INCLUDE = {
    "quantized": {"matmul"},
    "attention": {"matmul", "quantized"},
    "blocks": {"head", "matmul", "quantized"},
    "codebook": {"head", "matmul", "quantized"},
    "experts": {"matmul"},
    "head": {"matmul", "quantized"},
}


def test_includes_go_one_way():
    includes = {
        (str(path.parent.relative_to(CSRC)), str(Path(header).parent), path.name)
        for path in (*CSRC.rglob("*.h"), *CSRC.rglob("*.cpp"))
        for header in re.findall(r'#include "(.+)"', path.read_text())
    }
    assert ("head", "matmul", "sketch.h") in includes
    for folder, included, name in includes:
        allowed = {folder, ".", "isa", *MAY_ALSO_INCLUDE.get(folder, ())}
        assert included in allowed, f"{folder}/{name} may not include from {included}/"


def test_a_schema_follows_from_the_signature(isa):
    signatures = load_kernels(isa, False).signatures
    assert torch_schema(signatures["add_rms_norm"]) == (
        "(Tensor(a0!) arg0, Tensor(a1!) arg1, Tensor arg2, Tensor arg3, Tensor arg4, float arg5)"
        " -> ()"
    )
    assert signatures["rotary_embedding"][-2:] == ["int", "bool"]
    assert "pack_weight" not in signatures  # a helper is neither taped nor a torch op
