"""From a file's metadata to what config.json and generation_config.json would hold."""

import logging
import math
import re
from pathlib import Path
from typing import NamedTuple

from gguf import PoolingType

from corelm.configs.errors import StartError
from corelm.model.sources.gguf.architectures import find_architecture
from corelm.model.sources.gguf.header import Header, Metadata, Stored, damaged
from corelm.model.sources.gguf.layout import Layout
from corelm.model.sources.gguf.settings import Config, Settings
from corelm.model.sources.gguf.vocabulary import SUPPRESSED

logger = logging.getLogger(__name__)

MOST_POSITIONS = 1 << 24  # more than any model has; RoPE takes memory for each
STILL = 1e29  # a greater factor for one of RoPE's frequencies says that its pair does not turn
SIZE_KEYS = re.compile(r"_(size|size_per_layer_input|dim|heads|experts|cache)$")
POOLINGS = {PoolingType.NONE: "", PoolingType.MEAN: "mean", PoolingType.LAST: "last"}
YARN_KEYS = {
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "attention_factor": "yarn_attn_factor",
    "truncate": "yarn_truncate",
}
SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    SUPPRESSED: "suppress_tokens",
}


class Description(NamedTuple):
    config: Config
    pooling: str
    tensors: dict[str, Stored]  # by transformers' names


def describe(path: Path, header: Header) -> Description:
    name, kind = header.metadata.get("general.architecture"), header.metadata.get("general.type")
    if kind not in (None, "model"):
        raise StartError(f"{path} holds no model: its general.type is {str(kind)[:64]!r}")
    architecture = find_architecture(str(name), path)
    file = Settings(path, header, architecture.by_layer)
    pooling = file.count("pooling_type", 0)
    if pooling == PoolingType.RANK:
        raise StartError(f"{path} is a reranker, which is not read from GGUF: use its safetensors")
    if pooling not in POOLINGS:
        raise file.not_implemented("pooling_type")
    config = {"model_type": architecture.model_type} | _common_keys(file)
    config |= {ours: file.number(theirs) for ours, theirs in architecture.keys.items()}
    config |= architecture.derive(file, config) if architecture.derive else {}
    file.refuse_unread()
    _require_possible(file, config)
    tensors = Layout(architecture, config).locate(header.tensors, file.count("block_count"))
    return Description(config, POOLINGS[PoolingType(pooling)], tensors)


def sampling_defaults(metadata: Metadata) -> Config:
    prefix, defaults = "general.sampling.", {}
    for key in (key for key in metadata if key.startswith((prefix, SUPPRESSED))):
        value = metadata[key]
        if name := SAMPLING_KEYS.get(key.removeprefix(prefix)):
            # As it was written, before it was rounded to float32.
            defaults[name] = float(f"{value:.7g}") if isinstance(value, float) else value
        elif value:
            logger.warning("The file's default %s is not implemented, so it is not applied.", key)
    return defaults


def _common_keys(file: Settings) -> Config:
    if not (table := file.tensors.get("token_embd.weight")):
        raise StartError(f"{file.path} has no tensor token_embd.weight: give a whole model")
    hidden, heads = file.count("embedding_length"), file.count("attention.head_count")
    head_size = file.count("attention.key_length", hidden // heads or None)
    if file.count("attention.value_length", head_size) != head_size:
        raise file.not_implemented("attention.value_length")
    layers = file.count("block_count") - file.count("nextn_predict_layers", 0)
    has_last = file.has_tensor(rf"blk\.{layers - 1}\..*")
    if not has_last or file.count("block_count") > len(file.tensors):
        raise file.invalid("block_count")
    _require_possible(file, {"hidden_size": hidden, "head_dim": heads * head_size})
    if file.count("context_length") > MOST_POSITIONS:
        raise file.invalid("context_length")
    file.get("vocab_size")  # the table may have been cut since
    config = {
        "vocab_size": table.shape[0],
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": file.count("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": file.count("context_length"),
        "rms_norm_eps": file.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(file, head_size),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        # The generation config names those that end a reply. Else transformers' defaults would.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    if width := file.count("feed_forward_length", 0):
        config["intermediate_size"] = width
    for key, pattern in (("attention_bias", "attn_output"), ("mlp_bias", "ffn_down")):
        if file.has_tensor(rf"blk\.\d+\.{pattern}\.bias"):
            config[key] = True
    return config


def _require_possible(file: Settings, config: Config) -> None:
    """The plan counts memory by these, before any tensor's shape is compared."""
    most = max(size for stored in file.tensors.values() for size in stored.shape)
    for key, value in config.items():
        if SIZE_KEYS.search(key) and value > most:
            raise damaged(file.path, f"it claims a {key} beyond the sizes of its tensors")


def _rope(file: Settings, head_size: int) -> Config:
    rope = {"rope_type": "default", "rope_theta": file.number("rope.freq_base", 10000.0)}
    if (size := file.count("rope.dimension_count", head_size)) != head_size:
        rope["partial_rotary_factor"] = _share(size, head_size)
    context = file.count("context_length")
    original = file.count("rope.scaling.original_context_length", context)
    # Llama 3's scaling is stored as a factor for each frequency: LongRoPE's, at any length.
    both = file.metadata.get("rope_freqs.weight") or []
    short: list[float] = file.metadata.get("rope_factors_short.weight") or both
    long: list[float] = file.metadata.get("rope_factors_long.weight") or both
    kind = file.get("rope.scaling.type", "none" if short or long else "linear")
    if kind in ("none", "longrope") and (short or long):
        if not all(own and len(own) == size // 2 and min(own) > 0 for own in (short, long)):
            raise damaged(file.path, "its factors for RoPE do not fit its heads")
        if short == long == [1] * (size // 2) and file.get("rope.scaling.attn_factor", 1) == 1:
            return rope
        turning = short.count(1)
        if short == long and size == head_size and min(short[turning:], default=0) > STILL:
            share = _share(2 * turning, size)
            return rope | {"rope_type": "proportional", "partial_rotary_factor": share}
        return rope | {
            "rope_type": "longrope",
            "short_factor": short,
            "long_factor": long,
            "factor": context / original,
            "original_max_position_embeddings": original,
            "attention_factor": file.number("rope.scaling.attn_factor", 1.0),
        }
    if kind not in ("none", "linear", "yarn") or short or long:
        raise file.not_implemented("rope.scaling.type")
    factor = file.number("rope.scaling.factor", file.number("rope.scale_linear", 0))
    if kind == "none" or factor in (0, 1):
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        stated = {ours: file.get(f"rope.scaling.{theirs}") for ours, theirs in YARN_KEYS.items()}
        rope |= {key: value for key, value in stated.items() if value is not None}
        rope["original_max_position_embeddings"] = original
    return rope


def _share(part: int, whole: int) -> float:
    """It will be multiplied again, and rounded down."""
    share = part / whole
    return math.nextafter(share, 1) if int(share * whole) < part else share
