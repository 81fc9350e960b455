"""Reads the config.json of a Gemma 4 assistant."""

from copy import deepcopy
from types import SimpleNamespace
from typing import Any

from corelm.configs.errors import StartError, first_line
from corelm.configs.model import ModelConfig, require_positive

ASSISTANTS = ("gemma4_assistant", "gemma4_unified_assistant")  # by model_type
SIZES = ("backbone_hidden_size", "num_centroids", "centroid_intermediate_top_k")
SWITCHES = ("use_ordered_embeddings", "tie_word_embeddings")


def read_assistant_config(raw: dict[str, Any]) -> ModelConfig:
    from transformers import AutoConfig  # it is slow to import

    from corelm.model.load.config import read_model_config

    try:
        outer = AutoConfig.for_model(**deepcopy(raw))
        text = raw["text_config"] | {"model_type": outer.text_config.model_type}
    except Exception as error:  # transformers' validators raise many types
        raise StartError(f"config.json is not valid: {first_line(error)}") from error
    _, config = read_model_config(text, {})
    require_positive(outer, *SIZES)
    count, top_k = outer.num_centroids, outer.centroid_intermediate_top_k
    if outer.use_ordered_embeddings and (config.vocab_size % count or top_k > count):
        raise StartError(
            "config.json: num_centroids must divide vocab_size, and be at least "
            "centroid_intermediate_top_k"
        )
    config.source.assistant = SimpleNamespace(**{k: getattr(outer, k) for k in SIZES + SWITCHES})
    return config
