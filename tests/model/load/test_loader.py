import math

import pytest
import torch

from corelm import RequestError, SamplingParams, StartError
from corelm.configs.engine import EngineConfig
from corelm.model.load.plan import plan_model
from corelm.server.cli.main import main
from tests.checkpoints import (
    assert_matches_transformers,
    eager,
    edit_json,
    edit_weights,
    write_tiny,
)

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
        ({"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}, "Mixtral"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act gelu"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "MLX"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0, "layer_types": None}, "num_hidden_layers"),
        ({"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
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
    model = eager(tiny_copy)._engine.runner.model
    assert (model.embed_tokens.weight is model.lm_head.weight) == (head == "equal")


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_auto_dtype_keeps_weights_exact(tmp_path, stored):
    plan = plan_model(EngineConfig(model=str(write_tiny(tmp_path, dtype=stored))))
    assert plan.dtype == (torch.bfloat16 if stored == torch.bfloat16 else torch.float32)


@pytest.mark.parametrize("params", [SamplingParams(temperature=0), SamplingParams()])
def test_nan_logits_are_an_error(tiny_copy, params):
    edit_weights(tiny_copy, lambda weights: weights["model.norm.weight"][3].fill_(math.nan))
    with pytest.raises(RequestError, match="not finite"):
        eager(tiny_copy).generate("Hi", params)


def test_no_pickle_is_read(tiny_copy):
    (tiny_copy / "model.safetensors").rename(tiny_copy / "pytorch_model.bin")
    assert "only safetensors are read" in refusal(tiny_copy)


def test_a_models_code_never_runs(tiny_copy, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    (tiny_copy / "own.py").write_text(f"open({str(tiny_copy / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(tiny_copy / "config.json", auto_map=classes)
    edit_json(tiny_copy / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.Own"]})
    with pytest.raises(SystemExit) as ended:
        main(["check", str(tiny_copy), "--enforce-eager", "--trust-remote-code"])
    assert not ended.value.code and not (tiny_copy / "ran").exists()
