"""Writes a tiny checkpoint as a GGUF file, in llama.cpp's layout, with the gguf package."""

import json
import re
from collections import defaultdict

import gguf
import torch
from gguf import MODEL_ARCH, TokenType
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

from corelm.ops.formats.blocks import Type

ARCHITECTURES = {
    "gemma3_text": MODEL_ARCH.GEMMA3,
    "gemma4_text": MODEL_ARCH.GEMMA4,
    "gpt_oss": MODEL_ARCH.GPT_OSS,
    "granite": MODEL_ARCH.GRANITE,
    "granitemoe": MODEL_ARCH.GRANITE_MOE,
    "granitemoehybrid": MODEL_ARCH.GRANITE_MOE,
    "lfm2": MODEL_ARCH.LFM2,
    "lfm2_moe": MODEL_ARCH.LFM2MOE,
    "lfm3": None,  # which the gguf package lacks
    "llama": MODEL_ARCH.LLAMA,
    "ministral3": MODEL_ARCH.MISTRAL3,
    "mistral": MODEL_ARCH.LLAMA,
    "olmo2": MODEL_ARCH.OLMO2,
    "olmo3": MODEL_ARCH.OLMO2,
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
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
    "leading_dense_block_count": "num_dense_layers",
    "shortconv.l_cache": "conv_L_cache",
}
RENAMED = {  # in this order, to a name that the gguf package knows, or to llama.cpp's own
    r"\.dt_bias": ".dt_proj.bias",
    r"\.expert_bias": ".expert_bias.bias",
    r"(sinks|layer_scalar)$": r"\1.weight",
    r"_proj_bias$": "_proj.bias",
    r"(experts\.\w+_proj)$": r"\1.weight",
    r"model\.(layers.*feed_forward\.experts)": r"\1",
    r"model\.layers(\.\d+)\.router\.scale": r"blk\1.ffn_gate_inp.scale",
    r"model\.layers(\.\d+)\.router\.per_expert_scale": r"blk\1.ffn_down_exps.scale",
    r"post_operator_norm": "post_attention_layernorm",
    r"post_ffn_norm": "post_feedforward_layernorm",
    r"model\.layers(\.\d+)\.self_attn\.g(ate)?_proj": r"blk\1.attn_gate",
}
JOINED = {  # what the converter may store in one tensor
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def write_gguf(
    folder, path, kind=Type.F32, metadata=None, edit=None, joins=False, name=None, **options
):
    """`kind` is the type of the matrices, or a function of their names. A key that `metadata` gives
    as None is left out. `edit` may change the tensors, and give blocks as (type, bytes). `name` is
    the architecture's."""
    config = AutoConfig.from_pretrained(folder)
    architecture = ARCHITECTURES[config.model_type]
    name = name or gguf.MODEL_ARCH_NAMES.get(architecture, config.model_type)
    writer, tensors = gguf.GGUFWriter(path, name, **options), _tensors(folder, config, architecture)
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
        is_matrix = tensor.ndim > 1 and not re.search(r"ffn_gate_inp|conv1d|\.conv\.|bias", name)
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
    family, own = config.model_type, config.per_layer_config[-1]
    keys = {theirs: getattr(own, ours, None) for theirs, ours in KEYS.items()}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    head_size = keys["attention.key_length"] or config.hidden_size // config.num_attention_heads
    keys["rope.dimension_count"] = size = int(head_size * rope.get("partial_rotary_factor", 1))
    keys["rope.freq_base_swa"] = config.rope_parameters.get("sliding_attention", {}).get(
        "rope_theta"
    )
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
    elif rope["rope_type"] == "proportional":
        keys["rope.dimension_count"] = head_size
        tensors["rope_freqs.weight"] = torch.where(
            torch.arange(head_size // 2) < size // 2, 1, 1e30
        )
    elif rope["rope_type"] != "default":
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.yarn_beta_fast"] = rope.get("beta_fast")
        keys["rope.scaling.yarn_log_multiplier"] = rope.get("mscale_all_dim")
        keys["attention.temperature_scale"] = rope.get("llama_4_scaling_beta")
    if rope["rope_type"] != "llama3":
        keys["rope.scaling.original_context_length"] = original
    if family in ("gemma3_text", "gemma4_text", "lfm3", "olmo3"):
        keys["attention.sliding_window_pattern"] = [k[0] == "s" for k in config.layer_types]
    if family == "smollm3":
        keys["attention.rope_pattern"] = [*map(bool, config.no_rope_layers)]
    if heads := keys["ssm.time_step_rank"]:
        keys["ssm.inner_size"] = heads * config.linear_value_head_dim
        keys |= {"block_count": config.num_hidden_layers + 1, "nextn_predict_layers": 1}
        tensors[f"blk.{config.num_hidden_layers}.nextn.enorm.weight"] = torch.ones(4)
    return keys | _own_settings(config, tensors)


def _own_settings(config, tensors):
    family, layers, keys = config.model_type, config.per_layer_config, {}
    if hasattr(config, "num_local_experts"):
        keys["expert_count"] = config.num_local_experts
    if family == "gpt_oss":
        keys["expert_feed_forward_length"] = config.intermediate_size
    if family == "granitemoehybrid":
        keys["expert_shared_feed_forward_length"] = config.shared_intermediate_size
        keys["rope.scaling.finetuned"] = config.position_embedding_type == "rope"
        keys["ssm.state_size"] = config.mamba_d_state
    if family.startswith("lfm"):
        heads = [config.num_key_value_heads * (kind != "conv") for kind in config.layer_types]
        keys["attention.head_count_kv"] = heads
        keys["attention.layer_norm_rms_epsilon"] = config.norm_eps
        keys["feed_forward_length"] = len(tensors["blk.0.ffn_up.weight"])
        keys["expert_gating_func"] = 2 if family == "lfm2_moe" else None
    if family == "gemma4_text":
        keys["attention.head_count_kv"] = [own.num_key_value_heads for own in layers]
        keys["attention.key_length_swa"] = keys["attention.value_length_swa"] = layers[0].head_dim
        widths = [len(tensors[f"blk.{index}.ffn_up.weight"]) for index in range(len(layers))]
        keys |= {"feed_forward_length": widths, "expert_used_count": config.top_k_experts}
    return keys


def _tensors(folder, config, architecture):
    weights, experts = {}, defaultdict(dict)
    for name, tensor in load_file(folder / "model.safetensors").items():
        before, _, after = name.partition(".experts.")
        if after[:1].isdigit():
            index, _, part = after.partition(".")
            experts[f"{before}.experts.{part}"][int(index)] = tensor.float()
        else:
            weights |= _parts(name, _stored(name, tensor, config), config)
    weights |= {n: torch.stack([own[i] for i in sorted(own)]) for n, own in experts.items()}
    kinds = (
        [architecture, MODEL_ARCH.LLAMA] if architecture else [MODEL_ARCH.GEMMA3, MODEL_ARCH.LFM2]
    )
    maps = [gguf.get_tensor_name_map(kind, 8) for kind in kinds]
    if not architecture:
        weights["model.norm.weight"] = weights.pop("model.embedding_norm.weight")
    return {_name(name, maps): tensor for name, tensor in weights.items()}


def _name(name, maps):
    for pattern, replacement in RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return next(filter(None, (own.get_name(name, (".weight", ".bias")) for own in maps)), name)


def _parts(name, tensor, config):
    """The converter parts gate and up in gpt-oss and Granite."""
    if config.model_type == "gpt_oss" and ".experts." in name:
        tensor = tensor if name.endswith("bias") else tensor.mT
        if "gate_up" in name:
            gate, up = tensor[:, 0::2], tensor[:, 1::2]
            return {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}
    if found := re.fullmatch(r"model\.layers\.(\d+)\.(\w+)\.(in|out)put_linear\.weight", name):
        ending = "_exps" if tensor.ndim == 3 else "_shexp" * bool(config.num_local_experts)
        parts = ["gate", "up"] if found[3] == "in" else ["down"]
        names = [f"blk.{found[1]}.ffn_{part}{ending}.weight" for part in parts]
        return dict(zip(names, tensor.chunk(len(parts), dim=-2), strict=True))
    return {name: tensor}


def _stored(name, tensor, config):
    tensor, family = torch.atleast_1d(tensor.float().squeeze()), config.model_type
    pairs_rows = family.startswith(("llama", "mistral", "ministral", "granite", "smollm3"))
    if pairs_rows and name.split(".")[-2][:2] in "q_k_":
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
