"""The settings of each model that --pooling-model names."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import StartError

# These belong to the process. No other flag reaches a pooling model: one that changed its vectors
# would spoil an index whenever the chat model's setting changed.
SHARED = ["threads", "isa", "enforce_eager", "compilation_config"]
SHARED += ["download_dir", "cache_dir", "cache_size"]
TYPES: dict[str, Any] = {  # of the settings that its JSON may hold
    "served_model_name": str | list,
    **dict.fromkeys(["model", "revision", "tokenizer", "dtype", "quantization"], str),
    **dict.fromkeys(["max_model_len", "max_num_batched_tokens", "max_num_seqs"], int),
    "kv_cache_memory_bytes": int,
    **dict.fromkeys(["hf_overrides", "pooler_config"], dict),
}
EXAMPLE = '{"model": "intfloat/e5-small-v2", "served_model_name": "embed", "quantization": "int8"}'


def pooling_models(settings: EngineConfig) -> list[EngineConfig]:
    shared: dict[str, Any] = {name: getattr(settings, name) for name in SHARED}
    shared["pooler_config"] = {}
    given = settings.pooling_model
    listed = [given] if isinstance(given, str | Mapping) else given
    models = [EngineConfig(**shared | _own(each)) for each in listed]
    names = Counter(name for own in (settings, *models) for name in {*own.model_names})
    if twice := [name for name, count in names.items() if count > 1]:
        raise StartError(f"two models are named {twice[0]}: give one a served_model_name")
    return models


def _own(given: Any) -> dict[str, Any]:
    """A name, or JSON."""
    if not isinstance(given, Mapping) and not str(given).lstrip().startswith("{"):
        return {"model": str(given)}
    try:
        written = given if isinstance(given, Mapping) else json.loads(given)
    except (ValueError, RecursionError) as error:
        raise StartError(f"--pooling-model is not valid JSON ({error}): write {EXAMPLE}") from error
    own = {str(k).lower().replace("-", "_"): v for k, v in written.items() if v is not None}
    for key, value in own.items():
        if key not in TYPES:
            raise StartError(f"--pooling-model has no key {key}: it takes {', '.join(TYPES)}")
        items = value if isinstance(value, list) else []
        if not isinstance(value, TYPES[key]) or not all(isinstance(item, str) for item in items):
            raise StartError(f"--pooling-model: {key} cannot be {value!r}")
    if not own.get("model"):
        raise StartError(f"--pooling-model needs the key model, as in {EXAMPLE}")
    return own
