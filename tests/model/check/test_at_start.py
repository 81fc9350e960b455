"""The check at start catches planted kernels, and the model stays right."""

import pytest

from corelm.model.families.qwen3 import Qwen3, SwiGLU
from corelm.ops.attention import PagedAttention
from corelm.ops.custom_op import CustomOp
from corelm.ops.formats.weight import KernelWeight
from corelm.ops.linear import Linear
from corelm.ops.norms import RMSNorm
from corelm.ops.runtime.isa import FALLBACKS, choose_level
from corelm.ops.runtime.kernels import load_kernels
from corelm.ops.vocabulary import VocabHead
from corelm.server.cli import check
from tests.checkpoints import (
    assert_matches_transformers,
    eager,
    edit_weights,
    random_tokens,
    write_tiny,
)
from tests.faults import FAULTS, plant
from tests.oracle import our_logprobs


def test_sound_kernels_pass(tiny, isa, caplog):
    eager(tiny, isa=isa)
    assert "WRONG" not in caplog.text


@pytest.mark.parametrize("op", FAULTS, ids=lambda op: op.name)
def test_a_wrong_kernel_is_named_and_replaced(tiny, monkeypatch, caplog, op):
    plant(monkeypatch, op)
    assert_matches_transformers(tiny)
    [warning] = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert warning.startswith(f"WRONG KERNEL: {op.name} ")


@pytest.mark.parametrize("op", [Linear, PagedAttention, VocabHead], ids=lambda op: op.name)
def test_a_wrong_integer_kernel_is_named_and_replaced(tiny, monkeypatch, caplog, op):
    settings, windows = {"quantization": "int4", "kv_cache_dtype": "int8"}, [random_tokens(50)]
    sound = our_logprobs(eager(tiny, **settings), windows)
    plant(monkeypatch, op)
    assert (our_logprobs(eager(tiny, **settings), windows) - sound).abs().mean() < 0.01
    assert caplog.text.count("WRONG KERNEL") == 1 and f"WRONG KERNEL: {op.name} " in caplog.text


@pytest.mark.parametrize("kernel", ["codes_to_panels", "rescore_logits"])
def test_a_wrong_helper_of_a_codebook_is_caught(tiny, monkeypatch, caplog, isa, kernel):
    monkeypatch.setattr(load_kernels(isa, False), kernel, lambda *_: None)
    eager(tiny, isa=isa, quantization="int5")
    assert "WRONG KERNEL: vocab_head" in caplog.text
    assert ("WRONG KERNEL: linear" in caplog.text) == (kernel == "codes_to_panels")


def test_a_wrong_level_that_has_a_fallback_gives_way_to_it(tiny, monkeypatch, caplog):
    if (level := choose_level("auto")) == "portable":
        pytest.skip("no level lies below this one")
    monkeypatch.setitem(FALLBACKS, level, "portable")
    monkeypatch.setattr(load_kernels(level, False), "integer_linear", lambda out, *_: out.zero_())
    head = eager(tiny, quantization="int8")._engine.runner.model.lm_head
    assert head.kernels.level == "portable" and "The level portable runs instead" in caplog.text


def test_without_the_check_packed_reads_give_wrong_numbers(tiny, monkeypatch):
    plant(monkeypatch, RMSNorm)
    monkeypatch.setattr("corelm.model.check.at_start.check_kernels", lambda plan: [])
    with pytest.raises(AssertionError):
        assert_matches_transformers(tiny)


def test_a_wrong_tied_embedding_is_caught(tmp_path, monkeypatch, caplog):
    rows = KernelWeight.rows
    monkeypatch.setattr(KernelWeight, "rows", lambda weight, ids: rows(weight, ids ^ 1))
    assert_matches_transformers(write_tiny(tmp_path, tie_word_embeddings=True))
    assert "WRONG KERNEL: vocab_head" in caplog.text


class Doubled(CustomOp):
    """Its kernel is wrong."""

    name = "doubled"

    def forward_native(self, x):
        return x + x

    def forward_cpu(self, x):
        return x * 3


HOLDERS = {
    "list": (lambda op: [[op]], lambda held: held[0][0]),
    "dict": (lambda op: {"a": op}, lambda held: held["a"]),
    "closure": (lambda op: lambda: op, lambda held: held()),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_op_is_compared_wherever_it_is_held(tiny, monkeypatch, caplog, holder):
    (hold, fetch), init, forward = HOLDERS[holder], SwiGLU.__init__, SwiGLU.forward

    def with_op(mlp, config, ops):
        init(mlp, config, ops)
        mlp.held = hold(Doubled(ops))

    monkeypatch.setitem(CustomOp.registry, Doubled.name, Doubled)
    monkeypatch.setattr(SwiGLU, "__init__", with_op)
    monkeypatch.setattr(SwiGLU, "forward", lambda mlp, x: fetch(mlp.held)(forward(mlp, x)) / 2)
    assert_matches_transformers(tiny)
    assert "WRONG KERNEL: doubled" in caplog.text


def test_an_op_that_only_a_later_layer_calls_is_compared(tiny, monkeypatch, caplog):
    init, forward = Qwen3.__init__, SwiGLU.forward

    def with_op(model, config, ops):
        init(model, config, ops)
        for index, layer in enumerate(model.layers):
            layer.mlp.op, layer.mlp.is_used = Doubled(ops), index == 1

    def use(mlp, x):
        return mlp.op(forward(mlp, x)) / 2 if mlp.is_used else forward(mlp, x)

    monkeypatch.setitem(CustomOp.registry, Doubled.name, Doubled)
    monkeypatch.setattr(Qwen3, "__init__", with_op)
    monkeypatch.setattr(SwiGLU, "forward", use)
    assert_matches_transformers(tiny)
    assert "at layers.1.mlp.op" in caplog.text


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    """Query and key biases in the hundreds, as Qwen2.5 has."""

    def enlarge(weights):
        for name in weights:
            if name.endswith(("q_proj.bias", "k_proj.bias")):
                weights[name] *= 1500

    folder = write_tiny(tmp_path_factory.mktemp("biased"), "qwen2", hidden_size=512)
    edit_weights(folder, enlarge)
    return folder


CACHES = [{}, {"dtype": "float32"}, {"kv_cache_dtype": "int8"}]


@pytest.mark.parametrize("settings", CACHES, ids=str)
def test_huge_attention_scores_raise_no_alarm(biased, isa, caplog, settings):
    eager(biased, isa=isa, **settings)
    assert "WRONG" not in caplog.text


@pytest.mark.parametrize("flags", [[], ["--dtype", "float32"]], ids=str)
def test_huge_attention_scores_pass_the_full_check(biased, flags):
    with pytest.raises(SystemExit) as ended:
        check.main([str(biased), "--enforce-eager", *flags])
    assert not ended.value.code


@pytest.mark.parametrize("settings", CACHES, ids=str)
@pytest.mark.parametrize(
    "fault",
    [
        FAULTS[PagedAttention],
        lambda real, op, q, k, v, layout: real(op, q, k.flip(0), v, layout),
        lambda real, op, *args: real(op, *args) * 1.05,
    ],
    ids=["strides", "keys", "a slight error"],
)
def test_a_fault_is_still_caught_under_huge_scores(biased, monkeypatch, caplog, settings, fault):
    monkeypatch.setitem(FAULTS, PagedAttention, fault)
    plant(monkeypatch, PagedAttention)
    eager(biased, **settings)
    assert "WRONG KERNEL: paged_attention" in caplog.text
