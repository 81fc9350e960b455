"""generation_config.json, and the flags that replace or override it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import RequestError, StartError
from corelm.configs.model import eos_token_ids
from corelm.configs.sampling import REAL_RANGES, SamplingParams
from corelm.model.sources.files import read_json

FILE = "generation_config.json"
# Its keys, and the fields of SamplingParams that they set.
FIELDS = {name: name for name in (*REAL_RANGES, "top_k", "skip_special_tokens")}
FIELDS["max_new_tokens"] = "max_tokens"


class GenerationConfig(NamedTuple):
    defaults: dict[str, Any]  # for SamplingParams
    max_new_tokens: int  # The user's value is a cap. The model's own is only a default.
    eos_token_ids: tuple[int, ...]
    suppressed: tuple[int, ...]


def read_generation_config(
    own: dict[str, Any], settings: EngineConfig, max_len: int
) -> GenerationConfig:
    """`own` is the model's."""
    chosen = _chosen_by_flags(settings)
    merged = (own if settings.generation_config == "auto" else {}) | chosen
    _sampling_fields(settings.override_generation_config, "--override-generation-config")
    defaults = _sampling_fields(merged, FILE)
    if defaults.get("max_tokens", 0) > max_len:
        defaults["max_tokens"] = max_len
    cap = chosen.get("max_new_tokens") or max_len
    suppressed = eos_token_ids((own | chosen).get("suppress_tokens"), FILE, "suppress_tokens")
    return GenerationConfig(defaults, cap, eos_token_ids(own.get("eos_token_id"), FILE), suppressed)


def _sampling_fields(config: Mapping[str, Any], origin: str) -> dict[str, Any]:
    fields = {name: config[key] for key, name in FIELDS.items() if config.get(key) is not None}
    try:
        SamplingParams(**fields)
    except RequestError as error:
        raise StartError(f"{origin}: {error}") from error
    return fields


def _chosen_by_flags(settings: EngineConfig) -> dict[str, Any]:
    overrides = dict(settings.override_generation_config)
    given = {key for key, value in overrides.items() if value is not None}
    if unknown := given - {*FIELDS, "do_sample", "suppress_tokens"}:
        raise StartError(f"--override-generation-config: {min(unknown)} is not implemented")
    if settings.generation_config in ("auto", "vllm"):
        return overrides
    return read_json(Path(settings.generation_config, FILE)) | overrides
