"""Adapters with peft's names, against transformers on weights that are merged here."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from corelm import StartError
from corelm.configs.engine import EngineConfig
from corelm.model.load.fingerprint import model_fingerprint
from tests.checkpoints import (
    eager,
    edit_json,
    edit_weights,
    quantize_to,
    random_tokens,
    thinking_tokenizer,
    write_tiny,
)
from tests.ggufs import write_gguf
from tests.oracle import our_logprobs, transformers_logprobs

Q, UP = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.up_proj"
EMBEDDING, HEAD, BASE = "model.embed_tokens", "lm_head", "base_model_name_or_path"
WINDOWS = [[*random_tokens(30), 5, 299, 5]]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("base"), "qwen2", tie_word_embeddings=True)


class Adapter:
    """Keeps the merged weights beside the adapter's own."""

    def __init__(self, base, folder):
        self.base, self.folder, self.tensors = base, folder / "adapter", {}
        self.weights = {n: t.float() for n, t in load_file(base / "model.safetensors").items()}
        self.weights[f"{HEAD}.weight"] = self.weights[f"{EMBEDDING}.weight"].clone()
        self.folder.mkdir()

    def new(self, name, *shape):
        tensor = self.tensors[f"base_model.model.{name}"] = (torch.randn(shape) * 8).round() / 64
        return tensor

    def lora(self, module, scale=1.5, rank=4):
        weight = self.weights[f"{module}.weight"]
        weight = weight.T if module == EMBEDDING else weight
        name = (
            f"{module}.lora_embedding_{{}}" if module == EMBEDDING else f"{module}.lora_{{}}.weight"
        )
        down = self.new(name.format("A"), rank, weight.shape[1])
        weight += scale * self.new(name.format("B"), len(weight), rank) @ down
        return self

    def save(self, **settings):
        usual = {"peft_type": "LORA", BASE: str(self.base), "r": 4, "lora_alpha": 6}
        (self.folder / "adapter_config.json").write_text(json.dumps(usual | settings))
        save_file(self.tensors, self.folder / "adapter_model.safetensors")
        return self.folder

    def assert_is_served(self, llm):
        merged = shutil.copytree(self.base, self.folder.with_name("merged"), dirs_exist_ok=True)
        save_file(self.weights, merged / "model.safetensors", {"format": "pt"})
        rows = len(self.weights[f"{HEAD}.weight"])
        edit_json(merged / "config.json", tie_word_embeddings=False, vocab_size=rows)
        expected = transformers_logprobs(merged, WINDOWS, torch.float32)
        assert (our_logprobs(llm, WINDOWS) - expected).abs().max() < 2e-4


@pytest.fixture
def adapter(base, tmp_path):
    torch.manual_seed(0)
    return Adapter(base, tmp_path)


def start(folder, **settings):
    return eager(folder, max_model_len=64, **settings)


def refusal(folder, **settings):
    with pytest.raises(StartError) as caught:
        start(folder, **settings)
    return str(caught.value)


def test_scales_biases_and_saved_modules(adapter):
    adapter.lora(Q, 6 / 3, rank=9).lora(UP, 10 / 2).lora(EMBEDDING, 6 / 2)
    bias = adapter.new(f"{Q}.base_layer.bias", 48) + 2 * adapter.new(f"{Q}.lora_B.bias", 48)
    adapter.weights |= {
        f"{Q}.bias": bias,
        "model.norm.weight": adapter.new("model.norm.weight", 48),
    }
    patterns = {"rank_pattern": {"q_proj": 9}, "alpha_pattern": {r"^model.layers.1.*": 10}}
    adapter.assert_is_served(start(adapter.save(use_rslora=True, **patterns)))


def test_dora(adapter):
    weight = adapter.lora(UP).lora(HEAD).weights[f"{UP}.weight"]
    weight *= (adapter.new(f"{UP}.lora_magnitude_vector", 70) / weight.norm(dim=1))[:, None]
    adapter.assert_is_served(start(adapter.save(use_dora=True)))


@pytest.mark.parametrize("tied", [False, True])
def test_a_saved_table_is_tied_only_if_asked(adapter, tied):
    table = adapter.weights[f"{EMBEDDING}.weight"] = adapter.new(f"{EMBEDDING}.weight", 300, 48)
    adapter.weights |= {f"{HEAD}.weight": table.clone()} if tied else {}
    folder = adapter.save(modules_to_save=["embed_tokens"], ensure_weight_tying=tied)
    adapter.assert_is_served(start(folder))


def test_added_tokens_with_their_tokenizer(adapter, tmp_path):
    rows = adapter.new(f"{EMBEDDING}.token_adapter.trainable_tokens_delta", 3, 48)
    table = torch.cat([adapter.weights[f"{HEAD}.weight"], rows[1:]])
    table[5] = rows[0]
    adapter.weights |= {f"{EMBEDDING}.weight": table, f"{HEAD}.weight": table.clone()}
    assert "added tokens" in refusal(adapter.save(trainable_token_indices=[5, 300, 302]))
    thinking_tokenizer().save_pretrained(
        folder := adapter.save(trainable_token_indices=[5, 300, 301])
    )
    adapter.assert_is_served(llm := start(folder))
    quantize_to(folder, tmp_path / "small")
    for each in (llm, start(tmp_path / "small")):
        assert each.generate("<think>")[0].prompt_token_ids == [256, 258]


def test_it_is_merged_before_quantization(adapter):
    folder = adapter.lora(Q).lora(UP).save()
    adapter.assert_is_served(start(folder))
    models = folder, folder.with_name("merged")
    assert torch.equal(*(our_logprobs(start(m, quantization="int8"), WINDOWS) for m in models))


def test_no_stale_merge(adapter, tmp_path):
    adapter.base = shutil.copytree(adapter.base, tmp_path / "base")
    seen, fingerprints = [], set()
    for change in (
        lambda: adapter.lora(Q).save(),
        lambda: adapter.lora(UP).save(),
        lambda: edit_json(adapter.folder / "adapter_config.json", lora_alpha=7),
        lambda: edit_weights(adapter.base, lambda weights: weights[f"{Q}.weight"].neg_()),
    ):
        change()
        llm = start(adapter.folder, cache_dir=str(tmp_path / "kept"))
        seen.append(tuple(our_logprobs(llm, WINDOWS).tolist()))
        llm._engine.prepared.finish()
        fingerprints.add(model_fingerprint(EngineConfig(model=str(adapter.folder))))
    assert len({*seen}) == len(fingerprints) == 4 and [*tmp_path.glob("kept/*.weights.*")]


def test_another_base_can_be_named(adapter, tmp_path):
    folder, remedy = adapter.lora(Q).save(**{BASE: "/trainer/model"}), {BASE: str(adapter.base)}
    assert "not on this machine" in (message := refusal(folder)) and BASE in message
    adapter.assert_is_served(start(folder, hf_overrides=remedy))
    small = shutil.copytree(adapter.base, tmp_path / "bnb")
    edit_json(small / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    assert "bitsandbytes: name the unquantized" in refusal(adapter.save(**{BASE: str(small)}))


def test_an_adapter_on_the_hub_finds_its_base_there(adapter, tmp_path, monkeypatch):
    folders = {"adapter": adapter.lora(Q).save(**{BASE: "some/base"}), "base": adapter.base}
    for name, folder in folders.items():
        repository = tmp_path / "hub" / f"models--some--{name}"
        shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    adapter.assert_is_served(start("some/adapter", download_dir=str(tmp_path / "hub")))
    shutil.copytree(adapter.folder, repository / "snapshots" / ("a" * 40), dirs_exist_ok=True)
    whole = start("some/base", download_dir=str(tmp_path / "hub"))
    assert torch.equal(our_logprobs(whole, WINDOWS), our_logprobs(start(adapter.base), WINDOWS))


def test_full_weights_get_the_adapter_beside_them_only_if_asked(adapter, caplog):
    folder = shutil.copytree(adapter.base, adapter.lora(Q).save(), dirs_exist_ok=True)
    assert torch.equal(*(our_logprobs(start(each), WINDOWS) for each in (adapter.base, folder)))
    assert "adapter beside them is not applied" in caplog.text
    adapter.assert_is_served(start(folder, hf_overrides={BASE: str(folder)}))
    (folder / "adapter_model.safetensors").unlink()
    assert "no adapter_model.safetensors" in refusal(folder, hf_overrides={BASE: str(folder)})


def test_a_base_that_is_an_adapter_or_a_gguf_file_is_named(adapter, tmp_path):
    folder = adapter.lora(Q).save()
    assert "is an adapter too" in refusal(folder, hf_overrides={BASE: str(folder)})
    path = write_gguf(adapter.base, tmp_path / "base.gguf")
    assert "merged into a GGUF file" in refusal(folder, hf_overrides={BASE: str(path)})


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern"),
        ({"r": 8}, "lora_A.weight has shape"),
        ({BASE: None}, "names no base"),
    ],
)
def test_what_we_cannot_follow_is_named(adapter, settings, named):
    assert named in refusal(adapter.lora(Q).save(**settings))


def test_a_stray_tensor_and_a_cut_file_are_named(adapter):
    adapter.lora(Q).new("model.layers.7.mlp.up_proj.lora_A.weight", 4, 48)
    folder = adapter.save()
    assert "layers.7" in refusal(folder)
    path = folder / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-20])
    assert "adapter_model.safetensors is missing, cut off" in refusal(folder)


def test_a_trainers_wrappers_and_value_head_are_dropped(base, tmp_path):
    def wrap(weights):
        for name in [*weights]:
            weights[f"pretrained_model._orig_mod.{name}"] = weights.pop(name)
        weights["v_head.summary.weight"] = torch.ones(1, 48)

    edit_weights(folder := shutil.copytree(base, tmp_path / "trained"), wrap)
    assert torch.equal(*(our_logprobs(start(each), WINDOWS) for each in (base, folder)))


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("gemma4_text", ["per_layer_model_projection", "layers.5.self_attn.q_proj"]),
        ("lfm2", ["layers.0.conv.in_proj", "layers.1.feed_forward.w3"]),
        ("gpt_oss", ["layers.0.self_attn.v_proj"]),
        ("granitemoehybrid", ["layers.1.shared_mlp.input_linear"]),
    ],
)
def test_other_families_take_adapters(tmp_path, family, modules):
    adapter = Adapter(write_tiny(tmp_path / "base", family, tie_word_embeddings=True), tmp_path)
    for module in modules:
        adapter.lora(f"model.{module}")
    adapter.assert_is_served(eager(adapter.save(), dtype="float32"))
