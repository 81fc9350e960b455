import pytest
import torch
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.gptj.modeling_gptj import apply_rotary_pos_emb
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

import corelm.model.families  # noqa: F401  (registers every op)
from corelm import StartError
from corelm.configs.ops import OpConfig
from corelm.ops.custom_op import CustomOp
from tests.ops import build

CONFIG = OpConfig("portable")
ALWAYS = {"linear", "paged_attention", "vocab_head", "causal_conv1d", "gated_delta_rule"}
SMALL = {"rms_norm", "gemma_rms_norm", "rms_norm_gated", "rotary_embedding"}
SMALL |= {"silu_and_mul", "sigmoid_and_mul"}


@pytest.mark.parametrize(
    ("compiled", "entries", "expected"),
    [
        (False, (), ALWAYS | SMALL),
        (True, (), ALWAYS),
        (True, ("all",), ALWAYS | SMALL),
        (True, ("+rms_norm",), ALWAYS | {"rms_norm"}),
        (False, ("+rms_norm", "none"), ALWAYS | {"rms_norm"}),
        (False, ("-linear", "-rms_norm"), (ALWAYS | SMALL) - {"linear", "rms_norm"}),
    ],
)
def test_dispatch(compiled, entries, expected):
    config = OpConfig("portable", compiled, entries)
    chosen = {name for name, op in CustomOp.registry.items() if op.kernel_runs_under(config)}
    assert chosen & (ALWAYS | SMALL) == expected


@pytest.mark.parametrize("entries", [("rms_norm",), ("+",), ("all", "all"), ("+a", "-a")])
def test_malformed_custom_ops_are_refused(entries):
    with pytest.raises(StartError, match="custom_ops"):
        OpConfig("portable", False, entries)


def test_an_op_without_a_kernel_runs_its_native_form():
    class Double(CustomOp):
        def forward_native(self, x):
            return 2 * x

    assert Double(CONFIG)(3) == Double(CONFIG).forward_cpu(3) == 6


def test_a_name_registers_once():
    with pytest.raises(ValueError, match="already registered"):
        CustomOp.register("linear")(type("Other", (CustomOp,), {}))


def test_gemma_norm_equals_transformers():
    reference, x, residual = Gemma3RMSNorm(33), torch.randn(5, 33), torch.randn(5, 33)
    reference.weight.data = torch.randn(33)
    norm = build.gemma_rms_norm(CONFIG, reference.weight.data, 1e-6)
    torch.testing.assert_close(norm.forward_cpu(x), reference(x))
    torch.testing.assert_close(norm(x, residual), (reference(x + residual), x + residual))


def test_gated_norm():
    reference, x, gate = Qwen3NextRMSNormGated(12), torch.randn(5, 12), torch.randn(5, 12)
    weight = reference.weight.data = torch.randn(12)
    gate_last = build.rms_norm_gated(CONFIG, weight, 1e-6, norm_before_gate=True)
    torch.testing.assert_close(gate_last(x, gate), reference(x, gate))
    groups = (x * torch.nn.functional.silu(gate)).view(5, 3, 4)
    expected = torch.nn.functional.rms_norm(groups, [4], eps=1e-6).flatten(1) * weight
    torch.testing.assert_close(
        build.rms_norm_gated(CONFIG, weight, 1e-6, group_size=4)(x, gate), expected
    )


def test_interleaved_partial_rotary_equals_gptjs():
    frequencies, x = torch.rand(4), torch.randn(6, 2, 20)
    angles = torch.outer(torch.arange(6.0), frequencies)[None]
    turned = apply_rotary_pos_emb(x[None, ..., :8], angles.sin(), angles.cos())[0]
    rotary = build.rotary_embedding(CONFIG, 20, frequencies.tolist(), 6, is_neox_style=False)
    actual, _ = rotary.forward_native(x, x, torch.arange(6), torch.full([6], 6))
    torch.testing.assert_close(actual, torch.cat([turned, x[..., 8:]], dim=-1))
