"""How llama.cpp stores each of our families. To add one, add its entry to ARCHITECTURES."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from corelm.model.sources.gguf.settings import Config, Settings

# llama.cpp's name for a tensor, and transformers'. Both are without .weight or .bias.
OUTER_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}
GEMMA_NAMES = {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
PHI_NAMES = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
DELTA_NET_NAMES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}

# config.json's name for a setting, and llama.cpp's.
GRANITE_KEYS = {
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
EXPERT_KEYS = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
SHARED_EXPERT_KEYS = {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    keys: Mapping[str, str] = field(default_factory=dict)  # beside those of every family
    derive: Callable[[Settings, Config], Config] | None = None  # keys that take more than a name
    names: Mapping[str, str] = field(default_factory=dict)  # laid over LAYER_NAMES
    pairs_rows: bool = False  # whether RoPE's pairs are neighbours in queries and keys
    adds_one: bool = False  # to the weights of norms


def _llama(file: Settings, config: Config) -> Config:
    """Mistral's models are stored as llama too."""
    window = file.count("attention.sliding_window", 0)
    return {"model_type": "mistral", "sliding_window": window} if window else {}


def _window(file: Settings, config: Config) -> Config:
    return {"sliding_window": file.count("attention.sliding_window", 0) or None}


def _phi3(file: Settings, config: Config) -> Config:
    short = file.count("rope.scaling.original_context_length", config["max_position_embeddings"])
    return _window(file, config) | {"original_max_position_embeddings": short}


def _smollm3(file: Settings, config: Config) -> Config:
    lacks_rope = _every(4, config)
    has_rope = file.flags("attention.rope_pattern", [not lacks for lacks in lacks_rope])
    return {"no_rope_layers": [*map(int, has_rope)]}


def _gemma3(file: Settings, config: Config) -> Config:
    window, key = file.count("attention.sliding_window", 0), "attention.sliding_window_pattern"
    period = 6 if isinstance(file.get(key), list) else file.count(key, 6)
    slides = file.flags(key, [not is_full for is_full in _every(period, config)])
    file.number("rope.freq_base")  # the usual default would be wrong
    local = {"rope_type": "default", "rope_theta": file.number("rope.freq_base_swa", 10000.0)}
    # No key holds the scale of the scores. llama.cpp knows the 27B's by its depth.
    is_27b, heads = config["num_hidden_layers"] == 62, config["num_attention_heads"]
    return {
        "sliding_window": window or None,
        "layer_types": [f"{'sliding' if window and s else 'full'}_attention" for s in slides],
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": local,
        },
        "query_pre_attn_scalar": config["hidden_size"] // heads if is_27b else config["head_dim"],
    }


def _qwen3_moe(file: Settings, config: Config) -> Config:
    layers = range(config["num_hidden_layers"])
    dense = [index for index in layers if f"blk.{index}.ffn_down.weight" in file.tensors]
    return {"norm_topk_prob": True, "mlp_only_layers": dense}


def _qwen3_5(file: Settings, config: Config) -> Config:
    file.get("rope.dimension_sections")  # without images, all sections have the same position
    is_full = _every(file.count("full_attention_interval", 4), config)
    recurs = file.flags("attention.recurrent_layers", [not full for full in is_full])
    heads, key_heads = file.count("ssm.time_step_rank"), file.count("ssm.group_count")
    rope = {"partial_rotary_factor": 1.0} | config["rope_parameters"]
    return {
        "layer_types": [f"{'linear' if is_linear else 'full'}_attention" for is_linear in recurs],
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": file.count("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": file.count("ssm.inner_size") // heads,
        "linear_conv_kernel_dim": file.count("ssm.conv_kernel"),
        "rope_parameters": rope,
    }


def _every(period: int, config: Config) -> list[bool]:
    """For each layer, whether it ends a period."""
    return [
        period > 0 and (index + 1) % period == 0 for index in range(config["num_hidden_layers"])
    ]


ARCHITECTURES = {
    "gemma3": Architecture("gemma3_text", {}, _gemma3, GEMMA_NAMES, adds_one=True),
    "granite": Architecture("granite", GRANITE_KEYS, pairs_rows=True),
    "llama": Architecture("llama", {}, _llama, pairs_rows=True),
    "mistral3": Architecture("mistral", {}, _window, pairs_rows=True),
    "phi3": Architecture("phi3", {}, _phi3, PHI_NAMES),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen35": Architecture("qwen3_5_text", {}, _qwen3_5, DELTA_NET_NAMES, adds_one=True),
    "qwen35moe": Architecture(
        "qwen3_5_moe_text",
        EXPERT_KEYS | SHARED_EXPERT_KEYS,
        _qwen3_5,
        DELTA_NET_NAMES,
        adds_one=True,
    ),
    "qwen3moe": Architecture("qwen3_moe", EXPERT_KEYS, _qwen3_moe),
    "smollm3": Architecture("smollm3", {}, _smollm3, pairs_rows=True),
}
