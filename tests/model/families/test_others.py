"""The families that have no file of their own here, on random checkpoints."""

import json
import re
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from corelm import SamplingParams, StartError
from corelm.model.run.batch import Chunk, flatten
from corelm.ops.attention import PagedAttention
from corelm.ops.custom_op import intercept_ops
from tests.checkpoints import (
    assert_beats_bfloat16,
    assert_calibration_pays,
    assert_matches_transformers,
    byte_tokenizer,
    eager,
    edit_json,
    edit_weights,
    essence,
    logprob_errors,
    passes_check,
    quantize_to,
    random_tokens,
    replays,
    write_tiny,
)
from tests.faults import FAMILY_FAULTS, plant
from tests.oracle import our_logprobs, transformers_logprobs


def longrope(pairs, original):
    factors = {"short_factor": [1 + i / 9 for i in range(pairs)]}
    factors["long_factor"] = [1.0 + i for i in range(pairs)]
    scaling = {"type": "longrope", **factors}
    return {"rope_scaling": scaling, "original_max_position_embeddings": original}


def yarn(original):
    return {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": original}


WINDOW = {"use_sliding_window": True, "sliding_window": 41}
GRANITE = {"embedding_multiplier": 12, "attention_multiplier": 0.1, "residual_multiplier": 0.22}
GEMMA_ROPE = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 500}
VARIANTS = {
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True, **WINDOW}),
    "qwen3_moe, a dense layer": ("qwen3_moe", {"mlp_only_layers": [0]}),
    "qwen3_moe, every other, all chosen": (
        "qwen3_moe",
        {"decoder_sparse_step": 2, "num_experts_per_tok": 7, "attention_bias": True},
    ),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"spread": 0.1}),
    "gemma3": ("gemma3_text", {"query_pre_attn_scalar": 13, **GEMMA_ROPE}),
    "gemma3 untied, biases": (
        "gemma3_text",
        {"tie_word_embeddings": False, "attention_bias": True},
    ),
    "mistral": ("mistral", {"sliding_window": 33, "head_dim": 10}),
    "mistral, no window": ("mistral", {"sliding_window": None}),
    "ministral": (
        "ministral",
        {
            "sliding_window": 1,
            "head_dim": 12,
            "layer_types": ["full_attention", "sliding_attention"],
        },
    ),
    "qwen2, window": ("qwen2", {"max_window_layers": 1, **WINDOW}),
    "qwen3, window": ("qwen3", {"max_window_layers": 0, **WINDOW}),
    "phi3, window": ("phi3", {"sliding_window": 280}),
    "phi4-mini": (
        "phi3",
        {"partial_rotary_factor": 0.5, "tie_word_embeddings": True, **longrope(3, 128)},
    ),
    "smollm3": ("smollm3", {}),
    "smollm3, window, biases": ("smollm3", {"attention_bias": True, "mlp_bias": True, **WINDOW}),
    "granite": ("granite", {"logits_scaling": 3, "mlp_bias": True, **GRANITE}),
    "granite moe": ("granitemoe", {"logits_scaling": 3, "attention_bias": True, **GRANITE}),
    "granite moe, shared": (
        "granitemoeshared",
        {"num_local_experts": 5, "shared_intermediate_size": 9, **GRANITE},
    ),
    "granite 4": (
        "granitemoehybrid",
        {"num_local_experts": 0, "num_experts_per_tok": 0, **GRANITE},
    ),
    "granite 4, experts, NoPE": ("granitemoehybrid", {"position_embedding_type": "nope"}),
    "olmo2": ("olmo2", {"attention_bias": True}),
    "olmo3": ("olmo3", {"rope_scaling": yarn(64)}),
    "gemma4": ("gemma4_text", {"use_double_wide_mlp": True}),
    "gemma4, experts": (
        "gemma4_text",
        {
            "enable_moe_block": True,
            "num_experts": 7,
            "top_k_experts": 3,
            "moe_intermediate_size": 37,
        }
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "attention_bias": True}
        | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0},
    ),
    "gemma4 unified": (
        "gemma4_unified_text",
        {"head_dim": 12, "global_head_dim": 24, "sliding_window": 9, "tie_word_embeddings": False},
    ),
    "gpt-oss": (
        "gpt_oss",
        {"spread": 0.1, "swiglu_limit": 0.7, "rope_scaling": yarn(64) | {"truncate": False}},
    ),
    "lfm2": ("lfm2", {}),
    "lfm2, biases": ("lfm2", {"conv_bias": True, "block_auto_adjust_ff_dim": False}),
    "lfm2 moe": ("lfm2_moe", {"routed_scaling_factor": 1.5}),
    "lfm2 moe, plain": ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
    "lfm3": ("lfm3", {}),
    "lfm3, plain": (
        "lfm3",
        {"use_sandwich_norm": False, "use_attention_gate": False, "attention_bias": True},
    ),
    "ministral3": (
        "ministral3",
        {"rope_parameters": yarn(64) | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.3}},
    ),
}
OWN_OPS = ["granite moe", "olmo3", "gemma4", "gemma4, experts", "gpt-oss", "lfm2 moe", "lfm3"]
OWN_OPS += ["ministral3"]
EACH_KIND = ["qwen3_moe", "qwen3_5_moe", "gemma3", "mistral", "phi4-mini", "smollm3", "granite"]
EACH_KIND += OWN_OPS


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folders = {}

    def folder(variant):
        if variant not in folders:
            model_type, options = VARIANTS[variant]
            folders[variant] = write_tiny(tmp_path_factory.mktemp("model"), model_type, **options)
        return folders[variant]

    return folder


def seeded(count=40):
    return SamplingParams(max_tokens=count, seed=1, logprobs=2, ignore_eos=True)


@pytest.mark.parametrize("variant", VARIANTS)
def test_option_matches_transformers(written, variant, caplog):
    assert_beats_bfloat16(written(variant), max_num_batched_tokens=70)
    assert "WRONG" not in caplog.text


@pytest.mark.parametrize("variant", EACH_KIND)
def test_each_family_is_replayed_checked_and_quantized(written, variant, tmp_path, capsys, caplog):
    source, windows = written(variant), [random_tokens(200)]
    printed = quantize_to(source, stored := tmp_path / "int4")
    assert_calibration_pays(source, printed, tmp_path / "nearest")
    reference, errors = transformers_logprobs(source, windows, torch.float32), []
    for folder, bits in ((source, "int8"), (source, "int5"), (source, "int4"), (stored, None)):
        llm = eager(folder, quantization=bits, kv_cache_dtype="int8")
        errors.append((our_logprobs(llm, windows) - reference).abs().mean())
        assert replays(llm)
    assert 2 * errors[0] < errors[1] < errors[2] and errors[3] < 1.5 * errors[2]
    assert "WRONG" not in caplog.text and passes_check(source, "--dtype", "float32")
    capsys.readouterr()
    assert passes_check(stored)
    report = capsys.readouterr().out
    assert float(re.search(r"from transformers\) +(\S+)", report)[1]) < printed / 3


@pytest.mark.parametrize("variant", ["qwen3_moe", "gemma3", "mistral", "gemma4", "gpt-oss", "lfm3"])
@pytest.mark.parametrize("settings", [{}, {"quantization": "int5", "kv_cache_dtype": "int8"}])
def test_same_bits_in_any_batch_cache_and_speculation(written, variant, settings):
    folder, shared = written(variant), random_tokens(330)
    prompts = [shared, shared + random_tokens(70, 1), shared[:50], [7], shared[:64] + [1] * 30]
    solo = eager(folder, enable_prefix_caching=False, max_num_seqs=1, threads=1, **settings)
    expected = essence(solo.generate(prompts, seeded()))
    drafters = {"quantization": "int8"}, {"model": str(written("gemma3"))}
    for others in (
        {"max_num_batched_tokens": 7, "threads": 3},
        *({"speculative_config": d} for d in drafters),
    ):
        llm = eager(folder, **settings, **others)
        assert essence(llm.generate(prompts, seeded())) == expected
        again = llm.generate(prompts, seeded())
        assert essence(again) == expected and again[0].num_cached_tokens == 320


@pytest.mark.parametrize("variant", ["mistral", "gemma3"])
def test_a_window_needs_few_blocks_and_never_reads_a_freed_one(written, variant):
    folder, prompts = written(variant), [random_tokens(300, seed) for seed in range(3)]
    expected = essence(eager(folder).generate(prompts, seeded(200)))
    settings = {"max_model_len": 1000, "max_num_batched_tokens": 32}
    llm = eager(
        folder, kv_cache_memory_bytes=400_000 if variant == "gemma3" else 200_000, **settings
    )
    for op in llm._engine.runner.model.walk():
        if isinstance(op, PagedAttention) and op.window:
            assert len(op.cache.data) * 32 < 600
            with torch.inference_mode():
                op.cache.data.fill_(torch.nan)
    assert essence(llm.generate(prompts, seeded(200))) == expected


def test_compiled_mode(written, is_long):
    for name in EACH_KIND if is_long else ["qwen3_moe", "gemma4"]:
        llm = eager(written(name), enforce_eager=False, dtype="float32", max_model_len=512)
        llm.generate([random_tokens(length) for length in (1, 2, 100)], seeded(3))
        assert replays(llm) and logprob_errors(llm, written(name))[0].max() < 2e-4


@pytest.mark.parametrize("op", FAMILY_FAULTS, ids=lambda op: op.name)
def test_a_wrong_kernel_is_named_and_replaced(written, monkeypatch, caplog, op):
    plant(monkeypatch, op, FAMILY_FAULTS)
    assert_matches_transformers(written("qwen3_moe" if op.name == "experts" else "gemma3"))
    assert caplog.text.count("WRONG KERNEL") == 1 and f"WRONG KERNEL: {op.name} " in caplog.text


@pytest.mark.parametrize("drafter", [None, {"quantization": "int8"}])
def test_longrope_follows_the_length_of_each_text(tmp_path, drafter):
    """The prompts share blocks, and one of the replies crosses the limit."""
    write_tiny(tmp_path, "phi3", **longrope(6, 80))
    llm = eager(tmp_path, dtype="float32", max_num_batched_tokens=50, speculative_config=drafter)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    prompts = [random_tokens(200)[:length] for length in (40, 200, 66, 80, 81)]
    for result in llm.generate(prompts, seeded(20)) + llm.generate(prompts, seeded(20)):
        ids, [output] = [*result.prompt_token_ids], result.outputs
        for token, scores in zip(output.token_ids, output.logprobs, strict=True):
            expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(0)[token]
            assert abs(scores[token].logprob - expected) < 2e-4
            ids.append(token)
    assert result.num_cached_tokens == 64


def test_experts_in_one_tensor_as_qwen3_5_is_published(written, tmp_path):
    def fuse(weights):
        for name in [name for name in weights if name.endswith("experts.0.up_proj.weight")]:
            stem = name.removesuffix(".0.up_proj.weight")
            gate, up, down = (
                torch.stack([weights.pop(f"{stem}.{i}.{kind}_proj.weight") for i in range(7)])
                for kind in ("gate", "up", "down")
            )
            weights |= {f"{stem}.gate_up_proj": torch.cat([gate, up], 1), f"{stem}.down_proj": down}
        assert any(name.endswith("gate_up_proj") for name in weights)

    apart = written("qwen3_5_moe")
    edit_weights(fused := shutil.copytree(apart, tmp_path / "fused"), fuse)
    assert eager(fused).generate("Hi", seeded(5)) == eager(apart).generate("Hi", seeded(5))


@pytest.mark.parametrize(
    ("variant", "is_tied"),
    [("gemma3", True), ("gemma3", False), ("mistral", False), ("ministral3", True)],
)
def test_the_text_model_inside_a_multimodal_checkpoint(written, tmp_path, variant, is_tied):
    tied = {"tie_word_embeddings": is_tied}
    text = AutoConfig.from_pretrained(written(variant)).to_dict() | tied
    vision = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
    vision |= {"intermediate_size": 8, "image_size": 32}
    outer = variant if variant == "gemma3" else "mistral3"
    config = AutoConfig.for_model(
        outer, text_config=text, vision_config=vision, mm_tokens_per_image=4, **tied
    )
    whole = AutoModelForImageTextToText.from_config(config).eval()
    for weight in whole.parameters():
        weight.data = torch.randn_like(weight) * 0.2
    whole.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    tokens = torch.tensor([random_tokens(80)])
    expected = whole(tokens).logits[0, :-1].log_softmax(dim=1).gather(1, tokens[0, 1:, None])
    assert (our_logprobs(eager(tmp_path), tokens.tolist()) - expected[:, 0]).abs().max() < 2e-4
    assert passes_check(tmp_path)


@pytest.mark.parametrize(
    ("variant", "changes", "named"),
    [
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"sliding_window": None}, "sliding_window must be"),
        ("qwen3_moe", {"num_experts_per_tok": 8}, "must not exceed"),
        ("qwen3_moe", {"moe_intermediate_size": 38}, r"experts.0.gate_proj.weight has shape"),
        ("granite", {"logits_scaling": 0}, "logits_scaling must be"),
        (
            "mistral",
            {"model_type": "mistral3", "text_config": {"model_type": "qwen2"}},
            "implemented",
        ),
        (
            "mistral",
            {"model_type": "electra", "architectures": ["ElectraModel"]},
            "ElectraModel.*bert",
        ),
        ("mistral", {"model_type": "qwen4"}, "nearest that works, Qwen/Qwen3.5-4B"),
        ("granite 4", {"layer_types": ["mamba", "attention"]}, "nearest.*granite-4.0-micro"),
        ("gemma4", {"num_kv_shared_layers": 5}, "num_kv_shared_layers 5"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "is_causal|use_bidirectional"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 9}}}, "per_layer_config"),
    ],
)
def test_what_is_not_implemented_is_refused(written, tmp_path, variant, changes, named):
    folder = shutil.copytree(written(variant), tmp_path / "copy")
    edit_json(folder / "config.json", **changes)
    if "shape" not in named:
        (folder / "model.safetensors").unlink()  # so it is refused before a download
    with pytest.raises(StartError, match=named):
        eager(folder)


@pytest.mark.parametrize("variant", ["gemma4", "gpt-oss", "lfm3"])
def test_a_restart_has_the_same_bits_from_prepared_weights_and_from_disk(
    written, variant, tmp_path, caplog
):
    folders = {
        "cache_dir": str(tmp_path / "prepared"),
        "prefix_cache_dir": str(tmp_path / "prefixes"),
    }
    first, prompt = eager(written(variant), **folders), [random_tokens(330)]
    expected = essence(first.generate(prompt, seeded()))
    first._engine.disk.finish()
    first._engine.prepared.finish()
    with caplog.at_level("INFO", "corelm"):
        again = eager(written(variant), **folders).generate(prompt, seeded())
    assert essence(again) == expected and again[0].num_cached_tokens == 320
    assert "Using the prepared weights" in caplog.text


def test_gemma4_as_it_is_published(written, tmp_path):
    """It has other parts, and projections that the layers which reuse a cache never read."""

    def publish(weights):
        weights["model.layers.5.self_attn.k_proj.weight"] = torch.ones(80, 48)
        for name in [*weights]:
            weights[name.replace("model.", "model.language_model.", 1)] = weights.pop(name)
        weights["model.audio_tower.layers.0.weight"] = torch.ones(1)

    edit_weights(folder := shutil.copytree(source := written("gemma4"), tmp_path / "copy"), publish)
    text = json.loads((source / "config.json").read_text())
    del text["per_layer_config"], text["architectures"]
    outer = {"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"]}
    (folder / "config.json").write_text(
        json.dumps(outer | {"text_config": text | {"global_head_dim": 40}})
    )
    llm = eager(folder)
    assert llm.generate("Hi", seeded(5)) == eager(source).generate("Hi", seeded(5))
    assert passes_check(folder)
    [table] = llm._engine.runner.model.embed_tokens_per_layer.weight.operands
    spans = (line.split()[0].split("-") for line in open("/proc/self/maps") if str(folder) in line)  # noqa: PTH123, SIM115
    assert any(int(start, 16) <= table.data_ptr() < int(end, 16) for start, end in spans)


def test_gemma4_prefills_only_the_layers_that_have_a_cache(written):
    model, rows = eager(written("gemma4"))._engine.runner.model, {}

    def count(op, *args):
        rows[op.path] = len(args[0])
        return op.forward(*args)

    with torch.inference_mode(), intercept_ops(count):
        model(*flatten([Chunk(random_tokens(30), 0, [0], 1)]))
    assert [rows[f"layers.{i}.self_attn.qkv_proj"] for i in range(6)] == [30] * 4 + [1] * 2


def test_gpt_oss_in_mxfp4(tmp_path):
    """transformers' own decoder gives the checkpoint that it is compared with."""
    plain = write_tiny(tmp_path / "plain", "gpt_oss", hidden_size=64, intermediate_size=96)
    packed, stored = shutil.copytree(plain, tmp_path / "packed"), {}

    def replace_experts(weights):
        for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
            count, inputs, outputs = weights[name].shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
            weights[name] = convert_moe_packed_tensors(blocks, scales)
            stored.update({name: None, f"{name}_blocks": blocks, f"{name}_scales": scales})

    def pack(weights):
        weights |= stored
        for name in [name for name in stored if stored[name] is None]:
            del weights[name]

    edit_weights(plain, replace_experts)
    edit_weights(packed, pack)
    edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    ours, theirs = logprob_errors(llm := eager(packed, quantization="mxfp4"), plain)
    assert replays(llm) and ours.mean() < theirs.mean() and passes_check(packed)
    assert logprob_errors(eager(packed, quantization="int8"), plain)[0].mean() < 3 * theirs.mean()
    expected = pytest.approx(quantize_to(plain, tmp_path / "from plain"), rel=0.3)
    assert quantize_to(packed, tmp_path / "int4") == expected and passes_check(tmp_path / "int4")


def partial_rope(kind):
    full = {"rope_type": kind, "rope_theta": 1e6, "partial_rotary_factor": 0.5}
    return {
        "full_attention": full,
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }


def test_lfm3s_partial_rope_is_proportional_under_either_name(written, tmp_path):
    source, windows = written("lfm3"), [random_tokens(60)]
    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", rope_parameters=partial_rope("default"))
    ours = our_logprobs(eager(tmp_path, dtype="float32"), windows)
    assert (ours - transformers_logprobs(source, windows, torch.float32)).abs().max() < 1e-3


@pytest.mark.parametrize("variant", ["olmo3", "gemma3"])
def test_a_partial_rope_for_one_type_of_layer_is_refused(written, variant):
    with pytest.raises(StartError, match="partial_rotary_factor"):
        eager(written(variant), hf_overrides={"rope_parameters": partial_rope("default")})
