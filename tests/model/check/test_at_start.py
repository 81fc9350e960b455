"""The check at start catches planted kernels, and the model stays right."""

import pytest

from benchmarks.accuracy import our_logprobs
from corelm.ops import Linear, PagedAttention, RMSNorm, VocabHead
from tests.checkpoints import assert_matches_transformers, eager, random_tokens, write_tiny
from tests.faults import FAULTS, plant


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


def test_without_the_check_packed_reads_give_wrong_numbers(tiny, monkeypatch):
    plant(monkeypatch, RMSNorm)
    monkeypatch.setattr("corelm.model.load.loader.check_kernels", lambda build: [])
    with pytest.raises(AssertionError):
        assert_matches_transformers(tiny)


def test_a_wrong_tied_embedding_is_caught(tmp_path, monkeypatch, caplog):
    embed = VocabHead.embed
    monkeypatch.setattr(VocabHead, "embed", lambda op, ids: embed(op, ids ^ op.uses_kernel))
    assert_matches_transformers(write_tiny(tmp_path, tie_word_embeddings=True))
    assert "WRONG KERNEL: vocab_head" in caplog.text
