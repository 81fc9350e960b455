"""Writes a tiny checkpoint as a GGUF file, in llama.cpp's layout, with the gguf package."""

import json
from collections import defaultdict

import gguf
import torch
from gguf import MODEL_ARCH, TokenType
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

from corelm.ops.formats.blocks import Type

ARCHITECTURES = {
    "gemma3_text": MODEL_ARCH.GEMMA3,
    "granite": MODEL_ARCH.GRANITE,
    "llama": MODEL_ARCH.LLAMA,
    "mistral": MODEL_ARCH.LLAMA,
    "phi3": MODEL_ARCH.PHI3,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
    "qwen3_5_text": MODEL_ARCH.QWEN35,
    "qwen3_5_moe_text": MODEL_ARCH.QWEN35MOE,
    "qwen3_moe": MODEL_ARCH.QWEN3MOE,
    "smollm3": MODEL_ARCH.SMOLLM3,
}
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
JOINED = {  # what the converter may store in one tensor
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def write_gguf(folder, path, kind=Type.F32, metadata=None, edit=None, joins=False, **options):
    """`kind` is the type of the matrices, or a function of their names. A key that `metadata` gives
    as None is left out. `edit` may change the tensors, and give blocks as (type, bytes)."""
    config = AutoConfig.from_pretrained(folder)
    architecture = ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(path, name := gguf.MODEL_ARCH_NAMES[architecture], **options)
    tensors = _tensors(folder, config, architecture)
    keys = {f"{name}.{key}": value for key, value in _settings(config, tensors).items()}
    keys |= vocabulary_keys(AutoTokenizer.from_pretrained(folder), config.vocab_size)
    for key, value in (keys | (metadata or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    if joins:
        _join(tensors, config.num_hidden_layers)
    if edit:
        edit(tensors)
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[1].numpy(), raw_dtype=tensor[0])
            continue
        is_matrix = tensor.ndim > 1 and "ffn_gate_inp" not in name and "conv1d" not in name
        own = (kind(name) if callable(kind) else kind) if is_matrix else Type.F32
        writer.add_tensor(name, gguf.quantize(tensor.contiguous().numpy(), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def vocabulary_keys(tokenizer, size, pre="gpt-2"):
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    added = tokenizer.added_tokens_decoder
    tokens, types = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
    for token, index in tokenizer.get_vocab().items():
        if index < size:
            tokens[index], types[index] = token, TokenType.NORMAL
            if index in added:
                types[index] = TokenType.CONTROL if added[index].special else TokenType.USER_DEFINED
    keys = {"tokens": tokens, "token_type": [*map(int, types)]}
    if model["byte_fallback"]:
        keys |= {"model": "llama", "scores": [-float(index) for index in range(size)]}
        keys["add_space_prefix"] = tokenizer.tokenize("a")[0].startswith("\u2581")
    else:
        keys |= {"model": "gpt2", "pre": pre, "merges": [*map(" ".join, model["merges"])] or None}
    keys |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    keys["add_bos_token"] = bool(tokenizer.encode(""))
    own = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return own | {"tokenizer.chat_template": tokenizer.chat_template}


def _settings(config, tensors):
    """Adds RoPE's factors to the tensors."""
    keys = {theirs: getattr(config, ours, None) for theirs, ours in KEYS.items()}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    head_size = keys["attention.key_length"] or config.hidden_size // config.num_attention_heads
    keys["rope.dimension_count"] = size = int(head_size * rope.get("partial_rotary_factor", 1))
    keys["rope.freq_base"] = float(rope["rope_theta"])
    original = rope.get("original_max_position_embeddings")
    if rope["rope_type"] == "llama3":
        turns = original / (2 * torch.pi * rope["rope_theta"] ** (torch.arange(0, size, 2) / size))
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        tensors["rope_freqs.weight"] = 1 / (kept + (1 - kept) / rope["factor"])
    elif rope["rope_type"] == "longrope":
        keys["rope.scaling.attn_factor"] = rope["attention_factor"]
        for kind in ("short", "long"):
            tensors[f"rope_factors_{kind}.weight"] = torch.tensor(rope[f"{kind}_factor"])
    elif rope["rope_type"] != "default":
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.yarn_beta_fast"] = rope.get("beta_fast")
    if rope["rope_type"] != "llama3":
        keys["rope.scaling.original_context_length"] = original
    if config.model_type == "gemma3_text":
        keys["attention.sliding_window_pattern"] = [k[0] == "s" for k in config.layer_types]
    if config.model_type == "smollm3":
        keys["attention.rope_pattern"] = [*map(bool, config.no_rope_layers)]
    if heads := keys["ssm.time_step_rank"]:
        keys["ssm.inner_size"] = heads * config.linear_value_head_dim
        keys |= {"block_count": config.num_hidden_layers + 1, "nextn_predict_layers": 1}
        tensors[f"blk.{config.num_hidden_layers}.nextn.enorm.weight"] = torch.ones(4)
    return keys


def _tensors(folder, config, architecture):
    weights, experts = {}, defaultdict(dict)
    for name, tensor in load_file(folder / "model.safetensors").items():
        before, _, after = name.partition(".experts.")
        if after[:1].isdigit():
            index, _, part = after.partition(".")
            experts[f"{before}.experts.{part}"][int(index)] = tensor.float()
        elif after:
            weights[f"{name}.weight"] = tensor.float()
        else:
            weights[name.replace(".dt_bias", ".dt_proj.bias")] = _stored(name, tensor, config)
    weights |= {n: torch.stack([own[i] for i in sorted(own)]) for n, own in experts.items()}
    own, dense = (gguf.get_tensor_name_map(kind, 8) for kind in (architecture, MODEL_ARCH.LLAMA))
    suffixes = ".weight", ".bias"
    return {own.get_name(n, suffixes) or dense.get_name(n, suffixes): t for n, t in weights.items()}


def _stored(name, tensor, config):
    tensor, family = tensor.float().squeeze(), config.model_type
    if family in ("llama", "mistral", "granite", "smollm3") and name.split(".")[-2][:2] in "q_k_":
        heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
        return tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    if name.endswith("norm.weight"):
        return tensor + (family.startswith(("gemma3", "qwen3_5")) and "linear_attn" not in name)
    if "linear_attn" not in name:
        return tensor
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads

    def tiled(rows):
        return rows.unflatten(0, (key_heads, heads // key_heads, -1)).transpose(0, 1).flatten(0, 2)

    if "out_proj" in name:
        return tiled(tensor.T).T
    keys = 2 * key_heads * config.linear_key_head_dim * ("qkv" in name or "conv1d" in name)
    tensor = torch.cat([tensor[:keys], tiled(tensor[keys:])])
    return -tensor.exp() if name.endswith("A_log") else tensor


def _join(tensors, layers):
    for layer in range(layers):
        for joined, parts in JOINED.items():
            names = [f"blk.{layer}.{part}.weight" for part in parts]
            if all(name in tensors for name in names):
                tensors[f"blk.{layer}.{joined}.weight"] = torch.cat([*map(tensors.pop, names)], -2)
