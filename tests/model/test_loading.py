import math
import mmap
from pathlib import Path

import pytest
import torch

from corelm import RequestError, SamplingParams, StartError
from corelm.configs.engine import EngineConfig
from corelm.model.compare import named_ops
from corelm.model.kv_cache import MIB, Footprint, plan_cache
from corelm.model.plan import plan_model
from tests.checkpoints import (
    assert_matches_transformers,
    eager,
    edit_json,
    edit_weights,
    write_tiny,
)

QWEN3 = Footprint(weights=1_192_099_840, block=32 * 114688, state=0)
UP = "model.layers.1.mlp.up_proj.weight"


def refusal(folder, **settings):
    with pytest.raises(StartError) as caught:
        eager(folder, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda w: w.pop(UP), f"lacks the tensor {UP}"),
        (lambda w: w.pop("lm_head.weight"), "lacks the tensor lm_head.weight"),
        (lambda w: w.update({UP: w[UP].T.contiguous()}), f"{UP} has shape [48, 70]"),
        (lambda w: w.update({UP: w[UP].to(torch.int8)}), f"{UP} is I8"),
        (lambda w: w.update({"model.norm.bias": torch.ones(48)}), "model.norm.bias"),
    ],
)
def test_a_bad_tensor_is_named(tiny_copy, change, named):
    edit_weights(tiny_copy, change)
    assert named in refusal(tiny_copy)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}, "Qwen3Moe"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act gelu"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "MLX"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0, "layer_types": None}, "num_hidden_layers"),
        (
            {
                "use_sliding_window": True,
                "sliding_window": 8,
                "max_window_layers": 1,
                "layer_types": None,
            },
            "sliding",
        ),
    ],
)
def test_an_option_that_we_lack_is_named(tiny_copy, changes, named):
    edit_json(tiny_copy / "config.json", **changes)
    assert named in refusal(tiny_copy)


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "generation_config.json", "tokenizer.json"]
)
def test_a_cut_off_file_is_named(tiny_copy, name):
    path = tiny_copy / name
    path.write_bytes(path.read_bytes()[:-20])
    assert path.stem in refusal(tiny_copy).replace(str(tiny_copy), "")


@pytest.mark.parametrize(
    "pattern", ["model-00002*", "config.json", "tokenizer.json", "*index.json"]
)
def test_a_missing_file_is_named(tmp_path, pattern):
    [path] = write_tiny(tmp_path, shard="20KB").glob(pattern)
    path.unlink()
    assert path.name in refusal(tmp_path)


@pytest.mark.parametrize("head", ["equal", "different"])
def test_a_tied_config_with_a_stored_head(tiny_copy, head):
    edit_json(tiny_copy / "config.json", tie_word_embeddings=True)
    if head == "equal":
        table = "model.embed_tokens.weight"
        edit_weights(tiny_copy, lambda w: w.update({"lm_head.weight": w[table].clone()}))
    assert_matches_transformers(tiny_copy)
    assert (eager(tiny_copy)._engine.runner.decoder.embedding is None) == (head == "equal")


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_auto_dtype_keeps_weights_exact(tmp_path, stored):
    build = plan_model(write_tiny(tmp_path, dtype=stored), EngineConfig(model=""))
    assert build.dtype == (torch.bfloat16 if stored == torch.bfloat16 else torch.float32)


@pytest.mark.parametrize("params", [SamplingParams(temperature=0), SamplingParams()])
def test_nan_logits_are_an_error(tiny_copy, params):
    edit_weights(tiny_copy, lambda weights: weights["model.norm.weight"][3].fill_(math.nan))
    with pytest.raises(RequestError, match="not finite"):
        eager(tiny_copy).generate("Hi", params)


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "m-Q4_0.gguf").touch()
    for model in (tmp_path, tmp_path / "m-Q4_0.gguf", "some/Model-GGUF", "some/Model-GGUF:Q4_0"):
        with pytest.raises(StartError, match=r"is GGUF.*--quantization"):
            eager(model)


def plan(free_mib, sizes=QWEN3, **settings):
    return plan_cache(EngineConfig(model="", **settings), 40960, sizes, free_mib * MIB)


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_5_text"])
@pytest.mark.parametrize("dtype", ["auto", "int8"])
def test_the_cache_and_the_states_keep_to_their_budget(tmp_path, model_type, dtype):
    llm = eager(write_tiny(tmp_path, model_type), kv_cache_memory_bytes=MIB, kv_cache_dtype=dtype)
    ops = [op for _, op in named_ops(llm._engine.runner.decoder) if op.has_memory]
    held = [
        getattr(op, name, torch.empty(0)) for op in ops for name in ("cache", "scales", "states")
    ]
    assert 0.97 * MIB < sum(tensor.nbytes for tensor in held) <= MIB


def test_states_leave_room_for_the_context_that_was_asked_for():
    sizes = QWEN3._replace(state=20 * MIB)
    assert plan(3000, sizes).slots > plan(3000, sizes, max_model_len=12000).slots == 2
    assert plan(3000, sizes, max_model_len=12000).spare_bytes >= 0


def test_defaults_fit_a_4_gb_machine(caplog):
    cache = plan(3000)
    assert 4096 < cache.max_len == cache.blocks * 32 < 8192
    assert f"cut from 40960 to {cache.max_len}" in caplog.text


def test_a_length_that_cannot_fit_names_one_that_can():
    with pytest.raises(StartError, match=r"use \d+ or less") as caught:
        plan(3000, max_model_len=40960)
    fits = int(str(caught.value).split("use ")[1].split()[0])
    assert plan(3000, max_model_len=fits).max_len == fits


@pytest.mark.parametrize(
    ("free_mib", "settings", "named"),
    [
        (1000, {}, "allow 745 MiB more"),
        (30000, {"max_model_len": 50000}, "40960"),
        (3000, {"kv_cache_memory_bytes": 4 << 30}, "--kv-cache-memory-bytes"),
        (3000, {"kv_cache_memory_bytes": 4}, "one block"),
    ],
)
def test_what_cannot_fit_is_refused(free_mib, settings, named):
    with pytest.raises(StartError, match=named):
        plan(free_mib, **settings)


def test_the_cache_takes_memory_only_when_used(tiny):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    before = resident()
    llm = eager(tiny, kv_cache_memory_bytes=512 * MIB)
    llm.generate("Hi")
    assert resident() - before < 64 * MIB
