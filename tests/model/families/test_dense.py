"""Every config option against transformers."""

import pytest
import torch

from corelm import LLM, SamplingParams
from corelm.model.families.qwen3 import DecoderLayer
from tests.checkpoints import (
    assert_beats_bfloat16,
    assert_matches_transformers,
    eager,
    edit_json,
    edit_weights,
    logprob_errors,
    random_tokens,
    write_tiny,
)
from tests.oracle import mean_errors


def rope(rope_type, **options):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 5000.0} | options}


SHORT = {"original_max_position_embeddings": 128}
VARIANTS = {
    "qwen3": ("qwen3", {}),
    "qwen3 tied, biases": ("qwen3", {"tie_word_embeddings": True, "attention_bias": True}),
    "wide heads, one kv head": ("qwen3", {"head_dim": 80, "num_key_value_heads": 1}),
    "qwen2": ("qwen2", {"rms_norm_eps": 0.01}),
    "qwen2 tied, 3 to 1": ("qwen2", {"tie_word_embeddings": True, "num_attention_heads": 6}),
    "llama, no groups": ("llama", {"num_key_value_heads": None}),
    "llama biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 6}),
    "rope_theta": ("qwen3", rope("default")),
    "linear": ("llama", rope("linear", factor=4.0)),
    "yarn": ("qwen3", rope("yarn", factor=8.0, **SHORT)),
    "yarn tuned": (
        "qwen2",
        rope("yarn", factor=8.0, beta_fast=8.0, attention_factor=1.3, truncate=False, **SHORT),
    ),
    "llama3": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT),
    ),
    "fp16 shards": ("llama", {"dtype": torch.float16, "shard": "20KB"}),
    "fp32": ("qwen3", {"dtype": torch.float32}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_option_matches_transformers(tmp_path, variant):
    model_type, options = VARIANTS[variant]
    write_tiny(tmp_path, model_type, **options)
    assert_beats_bfloat16(tmp_path)


def test_every_level_matches_transformers(tiny, isa):
    assert_beats_bfloat16(tiny, isa=isa)


def test_native_forms_alone_match_transformers(tiny):
    entries = ["none", "-linear", "-paged_attention", "-vocab_head"]
    assert_matches_transformers(tiny, compilation_config={"custom_ops": entries})


def test_qwen3s_outliers(tiny_copy):
    def plant(weights):
        weights["model.layers.0.mlp.down_proj.weight"][35] *= 3000
        for layer in range(2):
            weights[f"model.layers.{layer}.self_attn.k_norm.weight"][[3, 11]] *= 96
            weights[f"model.layers.{layer}.self_attn.q_norm.weight"][[3, 11]] /= 96

    edit_weights(tiny_copy, plant)
    assert_beats_bfloat16(tiny_copy)


@pytest.mark.parametrize("scaling", [None, {"factor": 8.0, **SHORT}], ids=["default", "yarn"])
def test_both_spellings_of_config_give_the_same_bits(tmp_path, scaling):
    write_tiny(tmp_path, **rope("yarn" if scaling else "default", **scaling or {}))
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=3)
    expected = eager(tmp_path).generate(random_tokens(200), params)
    old = {"rope_theta": 5000, "rope_scaling": scaling and {"type": "yarn", **scaling}}
    edit_json(tmp_path / "config.json", ["rope_parameters", "dtype"], torch_dtype="bfloat16", **old)
    assert eager(tmp_path).generate(random_tokens(200), params) == expected
    edit_json(tmp_path / "config.json", ["torch_dtype", "layer_types", "architectures"])
    assert eager(tmp_path).generate(random_tokens(200), params) == expected


@pytest.mark.parametrize(
    ("model_type", "entries", "logged"),
    [
        ("qwen3", [], "Inductor: rms_norm, rotary_embedding, silu_and_mul"),
        ("qwen2", ["all"], "Mode: torch.compile"),
        ("qwen3", ["-paged_attention"], "Mode: eager"),
    ],
)
def test_compiled_mode_matches_transformers(
    tmp_path, caplog, monkeypatch, model_type, entries, logged
):
    caplog.set_level("INFO", "corelm")
    write_tiny(tmp_path, model_type)
    settings = {"enforce_eager": False, "compilation_config": {"custom_ops": entries}}
    llm = eager(tmp_path, dtype="float32", max_num_batched_tokens=299, **settings)
    if logged != "Mode: eager":
        monkeypatch.delattr(DecoderLayer, "forward")  # only its graph can run
    assert logged in caplog.text
    assert logprob_errors(llm, tmp_path)[0].max() < 2e-4


def test_compiled_steps_do_not_copy_the_cache(tiny):
    llm = LLM(tiny, max_model_len=256, max_num_seqs=1000)
    cache_shape = list(llm._engine.runner.model.layers[0].self_attn.attn.cache.data.shape)
    prompts = [random_tokens(length) for length in (1, 2, 40, 100)]
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as profile:
        llm.generate(prompts, SamplingParams(max_tokens=2))
        llm.generate(prompts[0], SamplingParams(max_tokens=2))
    events = profile.events()
    assert {e.name for e in events if cache_shape in e.input_shapes and "aten" in e.name} == set()
    assert max(event.cpu_memory_usage for event in events) < 1 << 20


def test_a_second_start_reuses_the_compile_cache(tiny):
    LLM(tiny, max_model_len=256)
    counters = torch._dynamo.utils.counters["inductor"]
    counters.clear()
    LLM(tiny, max_model_len=256)
    assert (counters["fxgraph_cache_hit"], counters["fxgraph_cache_miss"]) == (1, 0)


def test_error_on_trained_weights_is_at_most_half_that_of_bfloat16(talking, is_long):
    errors = mean_errors(str(talking), 2048 if is_long else 512)
    assert max(errors["eager"], errors["compiled"]) <= errors["transformers bfloat16"] / 2
