"""How llama.cpp stores each of our families. To add one, add its entry to ARCHITECTURES."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from corelm.configs.errors import StartError
from corelm.configs.nearest_model import nearest_advice
from corelm.model.sources.gguf import derive, names
from corelm.model.sources.gguf.settings import Config, Settings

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
GPT_OSS_KEYS = {
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "intermediate_size": "expert_feed_forward_length",
}
KV_HEADS, WIDTH = "attention.head_count_kv", "feed_forward_length"


@dataclass(frozen=True)
class Architecture:
    model_type: str
    keys: Mapping[str, str] = field(default_factory=dict)  # beside those of every family
    derive: Callable[[Settings, Config], Config] | None = None  # keys that take more than a name
    names: Mapping[str, str] = field(default_factory=dict)  # laid over LAYER_NAMES
    outer_names: Mapping[str, str] = field(default_factory=dict)  # laid over OUTER_NAMES
    experts: str = "mlp.experts"  # their path in a layer
    by_layer: tuple[str, ...] = ()  # keys that may differ between layers, which `derive` reads
    pairs_rows: bool = False  # whether RoPE's pairs are neighbours in queries and keys
    adds_one: bool = False  # to the weights of norms


GRANITE_MOE = Architecture(
    "granitemoe",
    GRANITE_KEYS,
    derive.granite_moe,
    names.GRANITE_MOE_NAMES,
    experts="block_sparse_moe.experts",
    by_layer=(KV_HEADS,),
    pairs_rows=True,
)
LFM2 = Architecture(
    "lfm2",
    {},
    derive.lfm2,
    names.LFM2_NAMES,
    names.LFM_OUTER_NAMES,
    experts="feed_forward.experts",
    by_layer=(KV_HEADS,),
)
QWEN3_5 = Architecture("qwen3_5_text", {}, derive.qwen3_5, names.DELTA_NET_NAMES, adds_one=True)
ARCHITECTURES = {
    "gemma3": Architecture("gemma3_text", {}, derive.gemma3, names.GEMMA_NAMES, adds_one=True),
    "gemma4": Architecture(
        "gemma4_text",
        {},
        derive.gemma4,
        names.GEMMA4_NAMES,
        names.GEMMA4_OUTER_NAMES,
        experts="experts",
        by_layer=(KV_HEADS, WIDTH),
    ),
    "gpt-oss": Architecture("gpt_oss", GPT_OSS_KEYS, derive.gpt_oss, names.GPT_OSS_NAMES),
    "granite": Architecture("granite", GRANITE_KEYS, derive.granite, pairs_rows=True),
    "granitehybrid": GRANITE_MOE,
    "granitemoe": GRANITE_MOE,
    "lfm2": LFM2,
    "lfm2moe": replace(LFM2, model_type="lfm2_moe", keys=EXPERT_KEYS, derive=derive.lfm2_moe),
    "lfm3": replace(LFM2, model_type="lfm3", derive=derive.lfm3, names=names.LFM3_NAMES),
    "llama": Architecture("llama", {}, derive.llama, pairs_rows=True),
    "mistral3": Architecture("mistral", {}, derive.mistral3, pairs_rows=True),
    "olmo2": Architecture("olmo2", {}, derive.olmo2, names.OLMO_NAMES),
    "phi3": Architecture("phi3", {}, derive.phi3, names.PHI_NAMES),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen35": QWEN3_5,
    "qwen35moe": replace(
        QWEN3_5, model_type="qwen3_5_moe_text", keys=EXPERT_KEYS | SHARED_EXPERT_KEYS
    ),
    "qwen3moe": Architecture("qwen3_moe", EXPERT_KEYS, derive.qwen3_moe),
    "smollm3": Architecture("smollm3", {}, derive.smollm3, pairs_rows=True),
}


def find_architecture(name: str, place: object) -> Architecture:
    if name not in ARCHITECTURES:
        raise StartError(
            f"{place} has the architecture {name[:64]!r}, which is not implemented. "
            f"{nearest_advice(name)}, or a file of {', '.join(ARCHITECTURES)}"
        )
    return ARCHITECTURES[name]
