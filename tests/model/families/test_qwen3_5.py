"""The family with recurrent layers, on random checkpoints that transformers writes."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from corelm import SamplingParams, StartError
from corelm.ops.recurrent import Recurrence
from corelm.server.cli import check
from tests.checkpoints import (
    assert_beats_bfloat16,
    assert_matches_transformers,
    byte_tokenizer,
    eager,
    edit_weights,
    logprob_errors,
    random_tokens,
    replays,
    write_tiny,
)
from tests.faults import HYBRID_FAULTS, plant
from tests.oracle import our_logprobs

FAMILY = "qwen3_5_text"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
VARIANTS = {
    "two value heads to a key head": {},
    "one to one, tied": {"linear_num_value_heads": 2, "tie_word_embeddings": True},
    "odd sizes": {"linear_value_head_dim": 37, "linear_conv_kernel_dim": 2, "attention_bias": True},
    "attention first, yarn": {
        "layer_types": ["full_attention", *["linear_attention"] * 4],
        "rope_parameters": YARN | {"rope_theta": 5000.0, "partial_rotary_factor": 0.5},
    },
}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("hybrid"), FAMILY)


def seeded(count=40):
    return SamplingParams(max_tokens=count, seed=1, logprobs=2, ignore_eos=True)


def essence(results):
    return [(output.token_ids, output.logprobs) for r in results for output in r.outputs]


@pytest.mark.parametrize("variant", VARIANTS)
def test_option_matches_transformers(tmp_path, variant):
    write_tiny(tmp_path, FAMILY, **VARIANTS[variant])
    assert_beats_bfloat16(tmp_path)


def test_every_level_matches_transformers(hybrid, isa, caplog):
    assert_matches_transformers(hybrid, isa=isa, max_num_batched_tokens=70)
    assert "WRONG" not in caplog.text


def test_compiled_mode(hybrid):
    llm = eager(hybrid, enforce_eager=False, max_model_len=512)
    assert replays(llm)
    with torch.profiler.profile(profile_memory=True) as profile:
        results = llm.generate([random_tokens(length) for length in (1, 2, 100)], seeded(3))
    assert max(event.cpu_memory_usage for event in profile.events()) < 1 << 20, "states are copied"
    assert essence(llm.generate(random_tokens(100), seeded(3))) == essence(results[2:])
    ours, theirs = logprob_errors(llm, hybrid)
    assert ours.mean() <= theirs.mean()


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_checkpoint_as_published(hybrid, tmp_path, is_tied):
    text = AutoConfig.from_pretrained(hybrid).to_dict()
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8}
    config = AutoConfig.for_model(
        "qwen3_5", text_config=text, vision_config=vision, tie_word_embeddings=is_tied
    )
    AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda w: w.update({"mtp.layers.0.q_proj.weight": torch.ones(3)}))
    whole = AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    tokens = torch.tensor([random_tokens(80)])
    expected = whole(tokens).logits[0, :-1].log_softmax(dim=1).gather(1, tokens[0, 1:, None])
    actual = our_logprobs(eager(tmp_path, dtype="float32"), tokens.tolist())
    assert (actual - expected[:, 0]).abs().max() < 2e-4
    with pytest.raises(SystemExit) as ended:
        check.main([str(tmp_path), "--enforce-eager", "--dtype", "float32"])
    assert not ended.value.code
    shorter = {"text_config": {"max_position_embeddings": 99}}
    assert eager(tmp_path, hf_overrides=shorter)._engine.validator.max_len == 99


@pytest.mark.parametrize("settings", [{}, {"quantization": "int4", "kv_cache_dtype": "int8"}])
def test_same_bits_in_any_batch_chunk_cache_and_threads(hybrid, settings):
    shared = random_tokens(100)
    prompts = [shared, shared + random_tokens(70, 1), shared[:50], [7], shared[:64] + [1] * 30]
    solo = eager(hybrid, enable_prefix_caching=False, max_num_seqs=1, threads=1, **settings)
    expected = essence(solo.generate(prompts, seeded()))
    for others in ({}, {"max_num_batched_tokens": 7, "threads": 3}):
        llm = eager(hybrid, **settings, **others)
        assert essence(llm.generate(prompts, seeded())) == expected
        assert essence(llm.generate(prompts, seeded())) == expected


def test_same_bits_after_preemption_and_over_stale_states(hybrid):
    prompts = [random_tokens(40, seed) for seed in range(6)]
    expected = essence(eager(hybrid).generate(prompts, seeded(150)))
    llm = eager(hybrid, max_model_len=200, kv_cache_memory_bytes=220_000)
    with torch.inference_mode():
        for op in llm._engine.runner.model.walk():
            if isinstance(op, Recurrence):
                op.cache.fill_(torch.nan)
    assert essence(llm.generate(prompts, seeded(150))) == expected
    assert llm._engine.scheduler.preemptions


def test_a_second_turn_reuses_its_prefix(hybrid):
    llm, cold = eager(hybrid), eager(hybrid, enable_prefix_caching=False)
    first = random_tokens(130)
    reply = llm.generate(first, seeded(70))[0].outputs[0].token_ids
    # A template may keep the reply as it was, or spell it and its opening anew.
    for second, reused in (([*first, *reply, 1, 2], 192), (first[:-3] + [1] * 60, 96)):
        [result] = llm.generate(second, seeded())
        assert result.num_cached_tokens == reused
        assert essence([result]) == essence(cold.generate(second, seeded()))


def test_int8_stays_near_transformers(hybrid, caplog):
    llm = eager(hybrid, quantization="int8", kv_cache_dtype="int8")
    ours, theirs = logprob_errors(llm, hybrid)
    assert ours.mean() <= 4 * theirs.mean() and "WRONG" not in caplog.text


@pytest.mark.parametrize("op", HYBRID_FAULTS, ids=lambda op: op.name)
def test_a_wrong_kernel_is_named_and_replaced(hybrid, monkeypatch, caplog, op):
    plant(monkeypatch, op)
    assert_matches_transformers(hybrid)
    assert caplog.text.count("WRONG KERNEL") == 1 and f"WRONG KERNEL: {op.name} " in caplog.text


def test_check_passes_heads_of_the_real_size(tmp_path):
    write_tiny(tmp_path, FAMILY, linear_key_head_dim=128, linear_value_head_dim=128)
    with pytest.raises(SystemExit) as ended:
        check.main([str(tmp_path), "--enforce-eager"])
    assert not ended.value.code


def test_what_the_family_lacks_is_refused(tmp_path):
    write_tiny(tmp_path, FAMILY)
    with pytest.raises(StartError, match="no multiple of linear_num_key_heads"):
        eager(tmp_path, hf_overrides={"linear_num_value_heads": 3})
