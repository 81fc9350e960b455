"""config.json, its overrides, and the other JSON files as people edit them."""

import json
from dataclasses import replace

import pytest

from corelm import SamplingParams, StartError
from corelm.model.families.llama import Llama, LlamaAttention
from corelm.model.families.qwen3 import DecoderLayer, SwiGLU
from corelm.model.layers import CausalLM
from corelm.model.load.config import read_model_config
from tests.checkpoints import TINY, assert_matches_transformers, eager, edit_json, write_tiny

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
OLD_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 128}


def saved(version, theta, scaling):
    if version == 4:
        return TINY | {"model_type": "qwen3", "rope_theta": theta, "rope_scaling": scaling}
    rope = {"rope_type": "default", "rope_theta": theta} | (scaling or {})
    return TINY | {"model_type": "qwen3", "rope_parameters": rope}


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize(
    ("scaling", "overrides", "theta", "new_scaling"),
    [
        (None, {"rope_scaling": YARN}, 5000, YARN),
        (None, {"rope_scaling": OLD_YARN}, 5000, YARN),
        (None, {"rope_parameters": YARN}, 5000, YARN),
        (None, {"rope_theta": 70}, 70, None),
        (None, {"rope_theta": 70, "rope_scaling": YARN}, 70, YARN),
        (YARN, {"rope_theta": 70}, 70, YARN),
        (YARN, {"rope_parameters": {"rope_theta": 70}}, 70, YARN),
        (YARN, {"rope_parameters": {"factor": 8.0}}, 5000, YARN | {"factor": 8.0}),
        (YARN, {"rope_scaling": None}, 5000, None),
        (LLAMA3, {"rope_scaling": YARN}, 5000, YARN),
    ],
)
def test_an_override_equals_a_checkpoint_saved_so(version, scaling, overrides, theta, new_scaling):
    _, overridden = read_model_config(saved(version, 5000, scaling), overrides)
    _, expected = read_model_config(saved(version, theta, new_scaling), {})
    assert overridden.rope == expected.rope
    assert expected.rope != read_model_config(saved(version, 5000, scaling), {})[1].rope


def test_saved_layer_types_do_not_hide_an_override(tiny):
    window = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
    layers = eager(tiny, hf_overrides=window)._engine.runner.model.layers
    assert [layer.self_attn.attn.window for layer in layers] == [0, 8]


class Mistral(Llama):
    """As a contributor might add it, without a thought for its window."""

    architectures = {"MistralForCausalLM"}
    implemented_keys = {"hidden_act"}

    def decoder_layer(self, config, ops):
        attention = LlamaAttention(replace(config, window=0), ops, qkv_bias=False, o_bias=False)
        return DecoderLayer(config, ops, attention, SwiGLU(config, ops))


def test_a_key_that_the_family_does_not_read_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(CausalLM.registry, "mistral", Mistral)
    write_tiny(tmp_path, "mistral", sliding_window=70)
    with pytest.raises(StartError, match="asks for sliding_window 70"):
        eager(tmp_path)
    edit_json(tmp_path / "config.json", sliding_window=None, unsloth_version="1")
    assert_matches_transformers(tmp_path)


def test_any_key_that_transformers_declares_must_be_listed(monkeypatch):
    monkeypatch.setattr(Llama, "implemented_keys", {"hidden_act", "attention_bias"})
    with pytest.raises(StartError, match="asks for mlp_bias True"):
        read_model_config(TINY | {"model_type": "llama", "mlp_bias": True}, {})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("is_causal", False),
        ("vocab_size", 0),
        ("num_key_value_heads", 0),
        ("max_position_embeddings", 0),
        ("rope_theta", 0),
        ("rms_norm_eps", -1.0),
        ("text_config", "x"),
    ],
)
def test_a_value_that_cannot_work_is_named(key, value):
    with pytest.raises(StartError, match=f"config.json.* {key}"):
        read_model_config(TINY | {"model_type": "llama", key: value}, {})


def test_a_key_without_effect_is_logged(tmp_path, caplog):
    edit_json(write_tiny(tmp_path, "llama") / "config.json", sliding_window=8)
    eager(tmp_path, hf_overrides={"rope_thetaa": 1})
    assert "no sliding_window" in caplog.text and "rope_thetaa is no key" in caplog.text


def test_rope_settings_added_by_hand():
    _, edited = read_model_config(saved(5, 5000, None) | {"rope_scaling": OLD_YARN}, {})
    assert edited.rope == read_model_config(saved(5, 5000, YARN), {})[1].rope
    with pytest.raises(StartError, match="rope_theta as both 70 and 5000"):
        read_model_config(saved(5, 5000, None) | {"rope_theta": 70}, {})
    with pytest.raises(StartError, match="needs a rope_type"):
        read_model_config(saved(5, 5000, None), {"rope_scaling": {"factor": 4.0}})


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("value", ["2", [2, None], 2.5, {"id": 2}, True], ids=str)
def test_a_mistyped_stop_id_is_named(tiny_copy, name, value):
    edit_json(tiny_copy / name, eos_token_id=value)
    with pytest.raises(StartError, match=f"^{name}.*eos_token_id"):
        eager(tiny_copy)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_saved_on_windows_give_the_same_bits(tiny, tiny_copy, encoding):
    for name in ("config.json", "generation_config.json"):
        text = json.dumps(json.loads((tiny_copy / name).read_text()), indent=2)
        (tiny_copy / name).write_text(text, encoding, newline="\r\n")
    params = SamplingParams(temperature=0, logprobs=1)
    assert eager(tiny_copy).generate("Hi", params) == eager(tiny).generate("Hi", params)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: "\ufeff" + text, "BOM"),
        (lambda text: text.rstrip()[:-1] + ",}", "line"),
        (lambda text: f"[{text}]", ""),
    ],
)
def test_a_tokenizer_file_that_cannot_be_read_is_named(tiny_copy, name, edit, cause):
    (tiny_copy / name).write_text(edit((tiny_copy / name).read_text()))
    with pytest.raises(StartError, match=f"{name}.* in {tiny_copy}: .*{cause}"):
        eager(tiny_copy)


@pytest.mark.parametrize("weight_map", [None, [], "model.safetensors"], ids=str)
def test_an_index_without_a_map_is_named(tmp_path, weight_map):
    write_tiny(tmp_path, shard="20KB")
    edit_json(tmp_path / "model.safetensors.index.json", weight_map=weight_map)
    with pytest.raises(StartError, match=r"index.json needs a weight_map"):
        eager(tmp_path)
