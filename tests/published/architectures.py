"""The families of chat_formats.py on their own architectures, with their published config keys."""

from dataclasses import replace

from tests.published.chat_formats import FORMATS
from tests.published.layouts import DENSE, GRANITE, LAYOUTS, SIZES, VISION, config, with_vision

GRANITE_MOE = GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 2, "rope_scaling": None}
GRANITE_MOE |= {"output_router_logits": False, "router_aux_loss_coef": 0.0}
GRANITE4 = GRANITE_MOE | {"num_local_experts": 0, "num_experts_per_tok": 0, "init_method": "mup"}
GRANITE4 |= {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
GRANITE4 |= {"shared_intermediate_size": 70, "mamba_n_heads": 4, "mamba_d_head": 24}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
YARN |= {"beta_fast": 32.0, "beta_slow": 1.0}
WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
OLMO3 = DENSE | WINDOWS | {"rope_scaling": YARN | {"attention_factor": 1.2}}
GPT_OSS = DENSE | WINDOWS | {"rope_scaling": YARN | {"truncate": False}, "head_dim": 16}
GPT_OSS |= {"num_local_experts": 5, "num_experts_per_tok": 2, "experts_per_token": 2}
GPT_OSS |= {"initial_context_length": 64, "swiglu_limit": 7.0, "attention_bias": True}
LFM = {key: value for key, value in SIZES.items() if key != "rms_norm_eps"} | {"norm_eps": 1e-5}
LFM2 = LFM | {"block_ff_dim": 96, "block_multiple_of": 8, "conv_L_cache": 3, "rope_theta": 1e6}
LFM2 |= {"full_attn_idxs": [1], "block_use_swiglu": True, "conv_dim": 48, "use_pos_enc": True}
LFM3 = LFM | {"num_hidden_layers": 5, "head_dim": 12, "sliding_window": 24, "pad_token_id": 0}
MINISTRAL = SIZES | {"model_type": "ministral3", "head_dim": 12, "sliding_window": None}
MINISTRAL["tie_word_embeddings"] = True
MINISTRAL["rope_parameters"] = YARN | {"rope_theta": 1e6, "llama_4_scaling_beta": 0.1}
MINISTRAL["rope_parameters"] |= {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0}
GEMMA4 = SIZES | WINDOWS | {"num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2}
GEMMA4 |= {"head_dim": 16, "global_head_dim": 32, "num_global_key_value_heads": None}
GEMMA4 |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0}
GEMMA4 |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": None}
CONFIGS = {
    "granite3.1": config("GraniteMoeForCausalLM", "granitemoe", **GRANITE_MOE),
    "granite4": config("GraniteMoeHybridForCausalLM", "granitemoehybrid", **GRANITE4),
    "olmo2": config("Olmo2ForCausalLM", "olmo2", **DENSE),
    "olmo3": config("Olmo3ForCausalLM", "olmo3", **OLMO3),
    "lfm2": config("Lfm2ForCausalLM", "lfm2", **LFM2),
    "lfm3": config("Lfm3ForCausalLM", "lfm3", **LFM3),
    "ministral3": with_vision("Mistral3", "mistral3", MINISTRAL, VISION),
    "gemma4": with_vision("Gemma4", "gemma4", GEMMA4, None),
    "gpt-oss": config("GptOssForCausalLM", "gpt_oss", **GPT_OSS),
}
EVERY_LAYOUT = LAYOUTS | {
    name: replace(FORMATS[name].layout, config=own, stops=FORMATS[name].layout.turn_end)
    for name, own in CONFIGS.items()
}
