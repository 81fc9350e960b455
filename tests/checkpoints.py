"""Small random checkpoints, written by transformers, and its answers for them."""

import json
import re
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from corelm import LLM
from corelm.model.quantize import convert
from corelm.ops.formats.codebook_rounding import round_to_nearest
from corelm.server.cli import check, quantize
from tests.oracle import our_logprobs, transformers_logprobs

TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 300
TINY_BLOCK_BYTES = 16384  # of the KV cache
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ mood }}{% endif %}"
)
THINKING_TEMPLATE = (
    "{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{% endfor %}[assistant]{{ '<think></think>' if enable_thinking is false else opening }}"
)
TINY = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
OWN_SIZES = {
    "qwen3": {"head_dim": 16},
    "qwen3_5_text": {
        "num_hidden_layers": 5,
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 16,
    },
    "gemma3_text": {
        "head_dim": 20,
        "sliding_window": 50,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "phi3": {"pad_token_id": 0},
    "smollm3": {"pad_token_id": 0, "no_rope_layer_interval": 2},
    "qwen3_moe": EXPERTS,
    "granitemoe": {"num_local_experts": 7, "num_experts_per_tok": 3, "attention_multiplier": 0.2},
    "olmo3": {"sliding_window": 45, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt_oss": {
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "head_dim": 14,
        "sliding_window": 37,
    },
    "lfm2": {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 7},
    "lfm2_moe": EXPERTS | {"num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
    "lfm3": {"num_hidden_layers": 5, "head_dim": 12, "sliding_window": 40, "pad_token_id": 0},
    "ministral3": {"head_dim": 10},
    "gemma4_text": {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "full_attention"] * 3,
        "head_dim": 16,
        "global_head_dim": 40,
        "sliding_window": 50,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 4.0,
    },
}
OWN_SIZES["granitemoehybrid"] = OWN_SIZES["granitemoe"] | {
    "layer_types": ["attention"] * 2,
    "position_embedding_type": "rope",
    "shared_intermediate_size": 21,
    "mamba_n_heads": 4,
}
OWN_SIZES["qwen3_5_moe_text"] = (
    OWN_SIZES["qwen3_5_text"]
    | EXPERTS
    | {"shared_expert_intermediate_size": 21, "num_hidden_layers": 4}
)


def byte_tokenizer():
    """One token for each byte, then <s> and </s>. It puts <s> before a prompt, as Llama's does."""
    vocab = {char: i for i, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocab, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        add_bos_token=True,
        chat_template=TEMPLATE,
    )


def thinking_tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = THINKING_TEMPLATE
    return tokenizer


def write_tiny(
    folder, model_type="qwen3", dtype=torch.bfloat16, shard="1GB", spread=0.2, **options
):
    defaults = TINY | OWN_SIZES.get(model_type, {})
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **defaults | options))
    randomized(model, spread).to(dtype).save_pretrained(folder, max_shard_size=shard)
    byte_tokenizer().save_pretrained(folder)
    return folder


def randomized(model, spread=0.2):
    """transformers starts norms at one and biases at zero, which would hide their misuse."""
    for name, weight in model.named_parameters():
        weight.data = torch.randn_like(weight) * spread + weight.data * ("norm" in name)
        if name.endswith("A_log"):  # from heads that forget at once to heads that remember
            weight.data = torch.linspace(-6, 2, len(weight))
        if name.endswith(("sinks", "router.scale", "per_expert_scale")):
            weight.data = weight.data * 2 + 1
        if name.endswith("k_norm.weight") and model.config.model_type == "gemma4_text":
            weight.data /= len(weight) ** 0.5  # Gemma 4 has no other scale on its scores
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "expert_bias")):
            buffer += torch.randn_like(buffer) * 0.1
    return model


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text())
    path.write_text(json.dumps({k: v for k, v in content.items() if k not in drop} | changes))


def edit_weights(folder, change):
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def random_tokens(count, seed=0):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def eager(folder, **settings):
    return LLM(folder, **{"enforce_eager": True} | settings)


def passes_check(*flags):
    with pytest.raises(SystemExit) as ended:
        check.main([*map(str, flags), "--enforce-eager"])
    return not ended.value.code


def replays(llm):
    return llm._engine.runner.model.replays


def logprob_errors(llm, folder, tokens=300):
    """Ours, and those of transformers in bfloat16, against transformers in float32."""
    windows = [random_tokens(tokens)]
    reference = transformers_logprobs(folder, windows, torch.float32)
    rounded = transformers_logprobs(folder, windows, torch.bfloat16)
    return (our_logprobs(llm, windows) - reference).abs(), (rounded - reference).abs()


def assert_matches_transformers(folder, **settings):
    errors, _ = logprob_errors(eager(folder, dtype="float32", **settings), folder)
    assert errors.max() < 2e-4


def assert_beats_bfloat16(folder, **settings):
    assert_matches_transformers(folder, **settings)
    ours, theirs = logprob_errors(eager(folder, **settings), folder)
    assert ours.mean() <= theirs.mean()


def essence(results):
    return [(result.outputs, result.prompt_logprobs) for result in results]


def plant_outliers(folder):
    """Makes a few features of every activation huge, and shrinks the weights that read them.

    The factors are powers of two, so a Qwen3 checkpoint keeps its function exactly.
    """
    path = Path(folder, "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for layer in [name.removesuffix("mlp.up_proj.weight") for name in weights if "up_proj" in name]:
        own = {name.split(".")[-2]: w for name, w in weights.items() if name.startswith(layer)}
        head_dim = len(own["k_norm"])
        same_value = [3 + head * head_dim for head in range(len(own["q_proj"]) // head_dim)]
        rotary_pair = [5, 5 + head_dim // 2]
        for source, features, readers, places, factor in (
            ("input_layernorm", [35, 200], ["q_proj", "k_proj", "v_proj"], [35, 200], 1024),
            ("post_attention_layernorm", [35, 77], ["gate_proj", "up_proj"], [35, 77], 1024),
            ("up_proj", [9, 400, 401], ["down_proj"], [9, 400, 401], 4096),
            ("v_proj", slice(3, None, head_dim), ["o_proj"], same_value, 1024),
            ("k_norm", rotary_pair, ["q_norm"], rotary_pair, 128),
        ):
            own[source][features] *= factor
            for reader in readers:
                own[reader][..., places] /= factor
    save_file(weights, path, {"format": "pt"})


def quantize_to(source, target, *flags):
    """Returns the KL that `corelm quantize` prints."""
    with redirect_stdout(printed := StringIO()):
        quantize.main([str(source), "-o", str(target), "--tokens", "1K", *map(str, flags)])
    return float(re.search(r"model: (\S+), on", printed.getvalue())[1])


def assert_calibration_pays(source, divergence, scratch):
    """Against the nearest levels of the same format. Some families gain less."""

    def nearest(kernels, weight, bits, _):
        return round_to_nearest(kernels, weight, bits, None).codes

    config = (source / "config.json").read_text()
    share = 0.75 if "qwen3_5" in config or '"enable_moe_block": true' in config else 0.5
    with patch.object(convert, "round_with_feedback", nearest):
        assert divergence < share * quantize_to(source, scratch)
