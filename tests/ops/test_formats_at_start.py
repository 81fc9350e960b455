"""The check at start on every level and format: quick enough for emulated CPUs too."""

from dataclasses import replace

import pytest
import torch

from corelm.configs.engine import EngineConfig
from corelm.configs.ops import OpConfig
from corelm.model.check.at_start import check_kernels
from corelm.model.check.kernels import compare_call
from corelm.model.load.plan import plan_model
from tests.ops import build


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": "float32"},
        {"quantization": "int8", "kv_cache_dtype": "int8"},
        {"quantization": "int5"},
        {"quantization": "int4"},
    ],
)
@torch.inference_mode()
def test_every_kernel_passes(tiny, isa, settings):
    plan = plan_model(EngineConfig(model=str(tiny), enforce_eager=True, **settings))
    assert check_kernels(replace(plan, ops=OpConfig(isa))) == []


@pytest.mark.parametrize("bits", [None, 8, 5, 4, "stored 4"])
def test_matrix_instructions_give_the_bits_of_single_rows(isa, bits):
    weight, x = torch.randn(40, 330).bfloat16(), torch.randn(73, 330)
    linear, native = (
        build.linear(ops, weight, None, bits)
        for ops in (OpConfig(isa), OpConfig(isa).without("linear"))
    )
    alone = torch.cat([linear(row) for row in x.split(1)])
    assert all(torch.equal(linear(x[:rows]), alone[:rows]) for rows in (4, 5, 8, 17, 41, 73))
    assert not compare_call(linear, (x,), native(x)).failed


def test_torch_may_use_the_matrix_instructions_between_two_products(isa):
    weight, x = torch.randn(256, 256).bfloat16(), torch.randn(32, 256)
    linear = build.linear(OpConfig(isa), weight, None, None)
    before = linear(x)
    weight[:100] @ weight  # on AMX, oneDNN configures the tiles and then releases them
    assert torch.equal(linear(x), before)
