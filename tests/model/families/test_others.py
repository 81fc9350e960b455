"""Mixtures of experts, Gemma 3, Mistral, Phi, SmolLM3 and Granite, on random checkpoints."""

import re
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from corelm import SamplingParams, StartError
from corelm.ops.attention import PagedAttention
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
}
EACH_KIND = ["qwen3_moe", "qwen3_5_moe", "gemma3", "mistral", "phi4-mini", "smollm3", "granite"]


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


@pytest.mark.parametrize("variant", ["qwen3_moe", "gemma3", "mistral"])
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
    for name in EACH_KIND if is_long else ["qwen3_moe"]:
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
    ("variant", "is_tied"), [("gemma3", True), ("gemma3", False), ("mistral", False)]
)
def test_the_text_model_inside_a_multimodal_checkpoint(written, tmp_path, variant, is_tied):
    tied = {"tie_word_embeddings": is_tied}
    text = AutoConfig.from_pretrained(written(variant)).to_dict() | tied
    vision = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
    vision |= {"intermediate_size": 8, "image_size": 32}
    outer = "mistral3" if variant == "mistral" else variant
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
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"sliding_window": None}, "sliding_window must be"),
        ("qwen3_moe", {"num_experts_per_tok": 8}, "must not exceed"),
        ("qwen3_moe", {"moe_intermediate_size": 38}, r"experts.0.gate_proj.weight has shape"),
        ("granite", {"logits_scaling": 0}, "logits_scaling must be"),
        (
            "mistral",
            {"model_type": "mistral3", "text_config": {"model_type": "ministral3"}},
            "implemented",
        ),
        ("mistral", {"model_type": "bert", "architectures": ["BertModel"]}, "BertModel.*encoder"),
    ],
)
def test_what_is_not_implemented_is_refused(written, tmp_path, variant, changes, named):
    folder = shutil.copytree(written(variant), tmp_path / "copy")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(StartError, match=named):
        eager(folder)
