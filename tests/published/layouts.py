"""Each family's files as they are published: config keys, tokenizer class and special tokens."""

import json
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, processors

from tests.checkpoints import randomized
from tests.published import templates
from tests.published.vocabularies import byte_level, mistral_large, sentence_pieces, with_tokens


@dataclass
class Layout:
    config: dict
    tokenizer_class: str
    vocabulary: Callable[[], str]
    template: str
    special: str  # the tokens, with spaces between them
    eos: str  # the tokenizer's
    turn_end: str
    stops: str = ""  # of generation_config.json, if it has that file
    marks: str = ""  # added tokens that are not special
    bos: str | None = None  # if it starts each text
    template_file: str = "tokenizer_config.json"
    tokens_beyond: list[str] = field(default_factory=list)  # for which the model has no row


def config(architecture, model_type, **keys):
    about = {"architectures": [architecture], "model_type": model_type}
    return about | {"torch_dtype": "bfloat16", "transformers_version": "4.51.0"} | keys


SIZES = {"hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2, "use_cache": True}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
SIZES |= {"attention_dropout": 0.0, "initializer_range": 0.02, "rms_norm_eps": 1e-6}
DENSE = SIZES | {"hidden_act": "silu", "rope_theta": 1e6, "tie_word_embeddings": True}
QWEN2 = DENSE | {"max_window_layers": 2, "sliding_window": 2048, "use_sliding_window": False}
QWEN3 = QWEN2 | {"head_dim": 16, "attention_bias": False, "rope_scaling": None}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
EXPERTS |= {"mlp_only_layers": [], "router_aux_loss_coef": 0.001}
LLAMA = DENSE | {"attention_bias": False, "mlp_bias": False, "pretraining_tp": 1}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 64}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "low_freq_factor": 1.0}
QWEN3_5 = SIZES | {"num_hidden_layers": 4, "head_dim": 32, "hidden_act": "silu"}
QWEN3_5 |= {"attn_output_gate": True, "full_attention_interval": 4, "mamba_ssm_dtype": "float32"}
QWEN3_5 |= {"layer_types": ["linear_attention"] * 3 + ["full_attention"], "mlp_only_layers": []}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_conv_kernel_dim": 4}
QWEN3_5 |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "mtp_num_hidden_layers": 1}
QWEN3_5["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e7, "mrope_interleaved": True}
QWEN3_5["rope_parameters"] |= {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
QWEN3_5_MOE = QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 24}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 48, "num_position_embeddings": 4, "patch_size": 2}
VISION = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
VISION |= {"intermediate_size": 8, "image_size": 32}
GEMMA3 = SIZES | {"head_dim": 20, "hidden_activation": "gelu_pytorch_tanh", "rope_theta": 1e6}
GEMMA3 |= {"attn_logit_softcapping": None, "final_logit_softcapping": None, "rope_scaling": None}
GEMMA3 |= {
    "query_pre_attn_scalar": 20,
    "rope_local_base_freq": 1e4,
    "cache_implementation": "hybrid",
}
GEMMA3 |= {"sliding_window": 24, "sliding_window_pattern": 2}
MISTRAL = DENSE | {"head_dim": 10, "sliding_window": None, "tie_word_embeddings": False}
PHI3 = DENSE | {"embd_pdrop": 0.0, "resid_pdrop": 0.0, "sliding_window": 262144, "pad_token_id": 0}
PHI3 |= {"original_max_position_embeddings": 48, "attention_bias": False}
PHI3["auto_map"] = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
PHI4_MINI = PHI3 | {"partial_rotary_factor": 0.5, "lm_head_bias": False, "interpolate_factor": 1}
SMOLLM3 = LLAMA | {"no_rope_layers": [1, 0], "no_rope_layer_interval": 2, "pad_token_id": 0}
GRANITE = LLAMA | {"attention_multiplier": 0.1, "embedding_multiplier": 12.0}
GRANITE |= {"logits_scaling": 8.0, "residual_multiplier": 0.22}


def longrope(pairs):
    factors = {"short_factor": [1.0] * pairs, "long_factor": [1.0 + 9 * i for i in range(pairs)]}
    return {"rope_scaling": {"type": "longrope", **factors}}


def with_vision(name, model_type, text, vision, **keys):
    text = {"model_type": f"{model_type}_text"} | text
    architecture = f"{name}ForConditionalGeneration"
    return config(architecture, model_type, text_config=text, vision_config=vision, **keys)


CHATML = {"special": "<|endoftext|> <|im_start|> <|im_end|>"}
CHATML |= {"eos": "<|im_end|>", "turn_end": "<|im_end|>"}
TAGS = "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>"
qwen = partial(Layout, tokenizer_class="Qwen2Tokenizer", marks=f"{TAGS} <|fim_prefix|>", **CHATML)
qwen2 = partial(qwen, vocabulary=partial(byte_level, "qwen2"), stops="<|im_end|> <|endoftext|>")
qwen3_5 = partial(qwen, vocabulary=partial(byte_level, "qwen3_5"), template=templates.QWEN3_5)
gemma = partial(
    Layout,
    tokenizer_class="GemmaTokenizer",
    vocabulary=partial(sentence_pieces, False),
    template=templates.GEMMA3,
    special="<pad> <eos> <bos> <unk> <mask> <start_of_turn> <end_of_turn>",
    marks="<table> </table>",
    bos="<bos>",
    eos="<eos>",
    turn_end="<end_of_turn>",
    stops="<eos> <end_of_turn>",
)
mistral = partial(
    Layout,
    template=templates.MISTRAL,
    special="<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] "
    "[TOOL_RESULTS] [/TOOL_RESULTS]",
    bos="<s>",
    **dict.fromkeys(["eos", "turn_end", "stops"], "</s>"),
)
phi = partial(Layout, eos="<|endoftext|>", turn_end="<|end|>", stops="<|end|> <|endoftext|>")
PHI_TOKENS = "<|endoftext|> <|system|> <|user|> <|assistant|> <|end|>"
LAYOUTS = {
    "qwen2": qwen2(config("Qwen2ForCausalLM", "qwen2", **QWEN2), template=templates.QWEN2),
    "qwen3": qwen2(config("Qwen3ForCausalLM", "qwen3", **QWEN3), template=templates.QWEN3),
    "qwen3_moe": qwen2(
        config("Qwen3MoeForCausalLM", "qwen3_moe", **QWEN3 | EXPERTS, norm_topk_prob=True),
        template=templates.QWEN3,
    ),
    "qwen3_5": qwen3_5(with_vision("Qwen3_5", "qwen3_5", QWEN3_5, QWEN_VISION)),
    "qwen3_5_moe": qwen3_5(with_vision("Qwen3_5Moe", "qwen3_5_moe", QWEN3_5_MOE, QWEN_VISION)),
    "llama3": Layout(
        config("LlamaForCausalLM", "llama", **LLAMA, rope_scaling=LLAMA3_ROPE),
        "PreTrainedTokenizerFast",
        partial(byte_level, "llama3"),
        templates.LLAMA3,
        "<|begin_of_text|> <|end_of_text|> <|start_header_id|> <|end_header_id|> <|eot_id|>",
        bos="<|begin_of_text|>",
        eos="<|eot_id|>",
        turn_end="<|eot_id|>",
        stops="<|end_of_text|> <|eot_id|>",
    ),
    "smollm2": Layout(
        config("LlamaForCausalLM", "llama", **LLAMA, rope_interleaved=False, is_llama_config=True),
        "GPT2Tokenizer",
        partial(byte_level, "gpt2"),
        templates.SMOLLM2,
        stops="<|im_end|>",
        **CHATML,
    ),
    "gemma3_text": gemma(
        config("Gemma3ForCausalLM", "gemma3_text", **GEMMA3), tokens_beyond=["<image_soft_token>"]
    ),
    "gemma3": gemma(with_vision("Gemma3", "gemma3", GEMMA3, VISION, mm_tokens_per_image=4)),
    "mistral": mistral(
        config("MistralForCausalLM", "mistral", **MISTRAL),
        "LlamaTokenizer",
        partial(sentence_pieces, True),
    ),
    "mistral3": mistral(
        with_vision("Mistral3", "mistral3", MISTRAL | {"model_type": "mistral"}, VISION)
        | {"tie_word_embeddings": False},
        "LlamaTokenizerFast",
        mistral_large,
        template_file="chat_template.json",
    ),
    "phi3": phi(
        config("Phi3ForCausalLM", "phi3", **PHI3, **longrope(6)),
        "LlamaTokenizer",
        partial(sentence_pieces, True),
        templates.PHI3,
        f"<unk> <s> {PHI_TOKENS}",
    ),
    "phi4_mini": phi(
        config("Phi3ForCausalLM", "phi3", **PHI4_MINI, **longrope(3)),
        "GPT2Tokenizer",
        partial(byte_level, "by case"),
        templates.PHI4_MINI,
        PHI_TOKENS,
        marks="<|tool|> <|/tool|> <|tool_call|> <|/tool_call|>",
    ),
    "smollm3": Layout(
        config("SmolLM3ForCausalLM", "smollm3", **SMOLLM3),
        "PreTrainedTokenizerFast",
        partial(byte_level, "llama3"),
        templates.SMOLLM3,
        stops="<|im_end|>",
        marks=TAGS,
        template_file="chat_template.jinja",
        **CHATML,
    ),
    "granite": Layout(
        config("GraniteForCausalLM", "granite", **GRANITE),
        "GPT2Tokenizer",
        partial(byte_level, "gpt2"),
        templates.GRANITE,
        "<|end_of_text|> <|start_of_role|> <|end_of_role|> <|tool_call|>",
        **dict.fromkeys(["eos", "turn_end", "stops"], "<|end_of_text|>"),
    ),
}


def write_text_files(folder, layout):
    """All but the weights. Returns the config."""
    added = [*layout.special.split(), *layout.marks.split()]
    backend = Tokenizer.from_str(with_tokens(layout.vocabulary(), added))
    vocab_size, find = backend.get_vocab_size(), backend.token_to_id
    backend.add_special_tokens([*layout.special.split(), *layout.tokens_beyond])
    backend.add_tokens([AddedToken(mark, normalized=False) for mark in layout.marks.split()])
    if bos := layout.bos:
        backend.post_processor = processors.TemplateProcessing(
            f"{bos} $A", special_tokens=[(bos, find(bos))]
        )
    backend.save(str(folder / "tokenizer.json"))
    raw = deepcopy(layout.config)
    ids = {"bos_token_id": bos and find(bos), "eos_token_id": find(layout.eos)}
    text = raw.get("text_config", raw)
    text.update({key: vocab_size for key in text if key.startswith("vocab_size")})
    text.update(vocab_size=vocab_size, **ids)
    described = {
        str(token_id): token.__getstate__()
        for token_id, token in backend.get_added_tokens_decoder().items()
    }
    names = {
        "bos_token": bos,
        "eos_token": layout.eos,
        "unk_token": "<unk>" if find("<unk>") else None,
    }
    files = {"config.json": raw, "tokenizer_config.json": names}
    names |= {"tokenizer_class": layout.tokenizer_class, "added_tokens_decoder": described}
    if layout.stops:
        files["generation_config.json"] = {"eos_token_id": [*map(find, layout.stops.split())]}
    if layout.template_file.endswith(".json"):
        files.setdefault(layout.template_file, {})["chat_template"] = layout.template
    else:
        (folder / layout.template_file).write_text(layout.template)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return raw


def write_published(folder, layout):
    raw = write_text_files(folder, layout)
    torch.manual_seed(0)
    model_class = getattr(transformers, raw["architectures"][0])
    model = model_class(transformers.AutoConfig.for_model(**deepcopy(raw)))
    randomized(model).bfloat16().save_pretrained(folder / "saved")
    (folder / "saved/model.safetensors").rename(folder / "model.safetensors")
    return folder
