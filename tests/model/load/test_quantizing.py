"""Quantized weights and the int8 KV cache, in whole models."""

import math
import shutil

import pytest
import torch

from corelm import RequestError, SamplingParams, StartError
from corelm.configs.rescoring import Rescoring
from corelm.ops.runtime.kernels import load_kernels
from tests.checkpoints import (
    eager,
    edit_weights,
    logprob_errors,
    plant_outliers,
    random_tokens,
    replays,
    write_tiny,
)
from tests.oracle import our_divergence, our_logprobs, reference_logprobs
from tests.texts import mixed_windows

# A guard for a short text. benchmarks/quality.py makes the comparison with the peers.
MOST_DIVERGENCE = {"int8": 0.0045, "int5": 0.1, "int4": 0.2}


@pytest.fixture(scope="module")
def spiked(talking, tmp_path_factory):
    folder = str(shutil.copytree(talking, tmp_path_factory.mktemp("outliers") / "copy"))
    plant_outliers(folder)
    windows = mixed_windows(str(talking), 1)
    return folder, windows, reference_logprobs(str(talking), windows)


@pytest.mark.parametrize("bits", MOST_DIVERGENCE)
def test_trained_weights_keep_their_quality_with_planted_outliers(spiked, bits):
    divergence = our_divergence(*spiked, quantization=bits, kv_cache_dtype="int8")
    assert 0 < divergence < MOST_DIVERGENCE[bits]


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen2", {"tie_word_embeddings": True, "dtype": torch.float16}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 80}),
    ],
)
@pytest.mark.parametrize("enforce_eager", [True, False])
def test_int8_stays_near_transformers(tmp_path, caplog, model_type, options, enforce_eager):
    folder = write_tiny(tmp_path, model_type, **options)
    llm = eager(folder, quantization="int8", kv_cache_dtype="int8", enforce_eager=enforce_eager)
    errors, of_bfloat16 = logprob_errors(llm, folder)
    # On normal numbers, int8 rounds four times as coarsely as bfloat16: 0.68% against 0.17%.
    assert errors.mean() < 4 * of_bfloat16.mean()
    assert "WRONG" not in caplog.text and replays(llm)


def test_a_wrong_quantizer_stops_the_start(tiny, monkeypatch):
    kernels = load_kernels("portable", False)
    real = kernels.quantize_weight
    monkeypatch.setattr(kernels, "quantize_weight", lambda *a: real(*a[:4], a[4].roll(1, 1)))
    with pytest.raises(StartError, match="went wrong"):
        eager(tiny, isa="portable", quantization="int4")


@pytest.mark.parametrize("name", ["mlp.down_proj", "self_attn.k_proj", "self_attn.v_proj"])
@pytest.mark.parametrize(
    "settings", [{"quantization": "int4"}, {"kv_cache_dtype": "int8"}], ids=str
)
def test_rounding_hides_no_nan(tiny_copy, name, settings):
    edit_weights(tiny_copy, lambda w: w[f"model.layers.0.{name}.weight"][1, 2].fill_(math.nan))
    with pytest.raises(RequestError, match="not finite"):
        eager(tiny_copy, **settings).generate("Hello")


def test_a_scanned_head_scores_and_picks_unlikely_tokens_in_full(tmp_path):
    """Prompt tokens and tokens with a positive bias are far from the best here."""
    folder = write_tiny(tmp_path, vocab_size=60000)
    scanned, whole = (eager(folder, quantization="int8") for _ in range(2))
    scanned._engine.runner.model.lm_head.rescoring = Rescoring(128, 1280, 0)
    head = whole._engine.runner.model.lm_head
    head.rescoring = Rescoring(10**4, 10**4, 14)  # every token is rescored
    windows = [random_tokens(60)]
    differences = our_logprobs(scanned, windows) - our_logprobs(whole, windows)
    assert 0 < differences.abs().max() < 0.03
    params = SamplingParams(
        temperature=0, logit_bias=dict.fromkeys(range(1000, 60000, 200), 100), min_tokens=16
    )
    prompts = [[token] for token in range(16)]
    assert scanned.generate(prompts, params) == whole.generate(prompts, params)


def test_a_scanned_head_gives_the_same_bits_in_any_batch_and_with_drafts(tmp_path):
    folder, lookup = (
        write_tiny(tmp_path, vocab_size=60000),
        {"method": "ngram", "num_speculative_tokens": 3},
    )
    params = [
        SamplingParams(seed=1, logprobs=2, max_tokens=12, **more)
        for more in (
            {},
            {"prompt_logprobs": 1},
            {"allowed_token_ids": [5, 6]},
            {"logit_bias": {7: 100}},
            {"min_tokens": 9},
        )
    ]
    prompts = [random_tokens(9, seed) for seed in range(5)]
    solo = eager(folder, quantization="int5", max_num_seqs=1, threads=1).generate(prompts, params)
    assert (
        eager(folder, quantization="int5", speculative_config=lookup).generate(prompts, params)
        == solo
    )


def test_every_reported_token_has_been_rescored(talking):
    llm, whole = (eager(talking, quantization="int8", max_model_len=128) for _ in range(2))
    whole._engine.runner.model.lm_head.rescoring = Rescoring(10**4, 10**4, 99)
    hot = SamplingParams(temperature=1.5, seed=1, max_tokens=100, logprobs=0, ignore_eos=True)
    [result] = llm.generate("Once upon a time", hot)
    [output], windows = result.outputs, [result.prompt_token_ids + result.outputs[0].token_ids]
    sampled = [
        scores[token] for token, scores in zip(output.token_ids, output.logprobs, strict=True)
    ]
    assert max(score.rank for score in sampled) > 10_000
    for reported in (torch.tensor([s.logprob for s in sampled]), our_logprobs(llm, windows)[-100:]):
        assert (reported - our_logprobs(whole, windows)[-100:]).abs().max() < 0.01
