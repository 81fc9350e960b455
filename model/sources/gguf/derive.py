"""For each architecture, the keys of config.json that take more than a new name.

Each function is given the keys of every family, and returns those to lay over them.
"""

from gguf import ExpertGatingFuncType

from corelm.configs.errors import StartError
from corelm.model.sources.gguf.settings import Config, Settings

MAMBA_KEYS = "conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank"


def llama(file: Settings, config: Config) -> Config:
    """Mistral's models are stored as llama too."""
    window = file.count("attention.sliding_window", 0)
    return {"model_type": "mistral", "sliding_window": window} if window else {}


def mistral3(file: Settings, config: Config) -> Config:
    rope = dict(config["rope_parameters"])
    if rope["rope_type"] == "yarn" and (
        scale := file.number("rope.scaling.yarn_log_multiplier", 0)
    ):
        rope |= {"mscale": 1.0, "mscale_all_dim": scale}
    if beta := file.number("attention.temperature_scale", 0):
        period = file.count("rope.scaling.original_context_length", file.count("context_length"))
        rope |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": period}
    return _window(file) | {
        "model_type": "ministral3" if beta else "mistral",
        "rope_parameters": rope,
    }


def phi3(file: Settings, config: Config) -> Config:
    short = file.count("rope.scaling.original_context_length", config["max_position_embeddings"])
    return _window(file) | {"original_max_position_embeddings": short}


def smollm3(file: Settings, config: Config) -> Config:
    lacks_rope = _every(4, config)
    has_rope = file.flags("attention.rope_pattern", [not lacks for lacks in lacks_rope])
    return {"no_rope_layers": [*map(int, has_rope)]}


def gemma3(file: Settings, config: Config) -> Config:
    # No key holds the scale of the scores. llama.cpp knows the 27B's by its depth.
    is_27b, heads = config["num_hidden_layers"] == 62, config["num_attention_heads"]
    scalar = config["hidden_size"] // heads if is_27b else config["head_dim"]
    return _windows(file, config, 6) | _two_ropes(file, config) | {"query_pre_attn_scalar": scalar}


def gemma4(file: Settings, config: Config) -> Config:
    own = _windows(file, config, 6) | _two_ropes(file, config)
    kinds, size = own["layer_types"], file.count("attention.key_length_swa")
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        if file.count(key, size) != size:
            raise file.not_implemented(key)
    if kinds[-1] != "full_attention":  # transformers would make it so
        raise file.not_implemented("attention.sliding_window_pattern")
    heads = file.counts("attention.head_count_kv", len(kinds))
    widths = file.counts("feed_forward_length", len(kinds))
    shared = file.count("attention.shared_kv_layers", 0)
    full = [index for index, kind in enumerate(kinds) if kind == "full_attention"]
    sizes = [config["head_dim"] if index in full else size for index in range(len(kinds))]
    own |= {
        "head_dim": size,
        "num_key_value_heads": heads[0],
        "per_layer_config": {
            str(index): {"head_dim": sizes[index], "num_key_value_heads": heads[index]}
            for index in range(len(kinds))
        },
        "attention_k_eq_v": not file.has_tensor(rf"blk\.{full[0]}\.attn_(v|qkv)\.weight"),
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "vocab_size_per_layer_input": config["vocab_size"],
        "hidden_size_per_layer_input": file.count("embedding_length_per_layer_input", 0),
        "final_logit_softcapping": file.number("final_logit_softcapping", 0) or None,
    }
    if count := file.count("expert_count", 0):
        own |= {"enable_moe_block": True, "num_experts": count}
        own["top_k_experts"] = file.count("expert_used_count")
        own["moe_intermediate_size"] = file.count("expert_feed_forward_length")
    return own


def gpt_oss(file: Settings, config: Config) -> Config:
    rope = config["rope_parameters"]
    if rope["rope_type"] == "yarn":  # as published; older files have no key for it
        rope = {"truncate": False} | rope
    return _windows(file, config, 2) | {"rope_parameters": rope}


def granite(file: Settings, config: Config) -> Config:
    """Granite 4 without Mamba layers keeps their settings. Its only MLP is its shared one."""
    for key in MAMBA_KEYS:
        file.get(f"ssm.{key}")
    if file.has_tensor(r"blk\.\d+\.ssm_.*"):
        raise StartError(
            f"{file.path} has Mamba layers, which are not implemented: "
            "use a Granite without them, such as ibm-granite/granite-4.0-micro"
        )
    width = file.count("expert_shared_feed_forward_length", 0)
    return {"intermediate_size": width} if width else {}


def granite_moe(file: Settings, config: Config) -> Config:
    count, has_rope = file.count("expert_count", 0), file.get("rope.scaling.finetuned", True)
    width = granite(file, config).get("intermediate_size", 0)
    own: Config = {"num_local_experts": count}
    own["num_experts_per_tok"] = file.count("expert_used_count", None if count else 0)
    if count and not width:
        if not has_rope:
            raise file.not_implemented("rope.scaling.finetuned")
        return own
    return own | {
        "model_type": "granitemoehybrid",
        "shared_intermediate_size": width or file.count("feed_forward_length"),
        "position_embedding_type": "rope" if has_rope else "nope",
        "layer_types": ["full_attention"] * config["num_hidden_layers"],
        "mamba_n_heads": 1,  # transformers checks it, even without such layers
    }


def lfm2(file: Settings, config: Config) -> Config:
    return _convolutions(file, config) | {"block_auto_adjust_ff_dim": False}


def lfm2_moe(file: Settings, config: Config) -> Config:
    if file.count("expert_gating_func") != ExpertGatingFuncType.SIGMOID:
        raise file.not_implemented("expert_gating_func")
    return _convolutions(file, config) | {
        "num_dense_layers": file.count("leading_dense_block_count", 0),
        "routed_scaling_factor": file.number("expert_weights_scale", 0) or 1.0,
        "use_expert_bias": file.has_tensor(r"blk\.\d+\.exp_probs_b\.bias"),
    }


def lfm3(file: Settings, config: Config) -> Config:
    windows, own = _windows(file, config, None), _convolutions(file, config)
    kinds = zip(own["layer_types"], windows["layer_types"], strict=True)
    own["layer_types"] = [kind if kind == "conv" else attention for kind, attention in kinds]
    own["use_sandwich_norm"] = file.has_tensor(r"blk\.0\.post_ffw_norm\.weight")
    own["use_attention_gate"] = file.has_tensor(r"blk\.\d+\.attn_gate\.weight")
    return windows | own | _two_ropes(file, config)


def olmo2(file: Settings, config: Config) -> Config:
    """With a window, it is OLMo 3."""
    if not file.count("attention.sliding_window", 0):
        return {}
    ropes = _two_ropes(file, config, config["rope_parameters"]["rope_theta"])
    return {"model_type": "olmo3"} | _windows(file, config, 4) | ropes


def qwen3_moe(file: Settings, config: Config) -> Config:
    layers = range(config["num_hidden_layers"])
    dense = [index for index in layers if f"blk.{index}.ffn_down.weight" in file.tensors]
    return {"norm_topk_prob": True, "mlp_only_layers": dense}


def qwen3_5(file: Settings, config: Config) -> Config:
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


def _convolutions(file: Settings, config: Config) -> Config:
    """LFM's layers without KV heads."""
    heads = file.counts("attention.head_count_kv", config["num_hidden_layers"])
    if len({*heads} - {0}) > 1:
        raise file.not_implemented("attention.head_count_kv")
    return {
        "layer_types": ["full_attention" if count else "conv" for count in heads],
        "conv_L_cache": file.count("shortconv.l_cache"),
        "norm_eps": config["rms_norm_eps"],
    }


def _window(file: Settings) -> Config:
    return {"sliding_window": file.count("attention.sliding_window", 0) or None}


def _windows(file: Settings, config: Config, usual_period: int | None) -> Config:
    """The pattern has a flag for each layer, or is a period that a layer without a window ends."""
    window, key = file.count("attention.sliding_window", 0), "attention.sliding_window_pattern"
    period = 0 if isinstance(file.get(key), list) else file.count(key, usual_period)
    slides = file.flags(key, [not is_full for is_full in _every(period, config)])
    kinds = [f"{'sliding' if window and own else 'full'}_attention" for own in slides]
    return _window(file) | {"layer_types": kinds}


def _two_ropes(file: Settings, config: Config, usual_base: float = 10000.0) -> Config:
    """Layers with a window have their own base, and no scaling."""
    file.number("rope.freq_base")  # the usual default would be wrong
    local = {"rope_type": "default", "rope_theta": file.number("rope.freq_base_swa", usual_base)}
    return {
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local}
    }


def _every(period: int, config: Config) -> list[bool]:
    """For each layer, whether it ends a period."""
    return [
        period > 0 and (index + 1) % period == 0 for index in range(config["num_hidden_layers"])
    ]
