"""How a model pools: by its sentence-transformers files, and by vLLM's settings, which win."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import StartError, first_line, not_implemented
from corelm.model.load.plan import ModelPlan
from corelm.model.sources.files import read_json

logger = logging.getLogger(__name__)

MODES = {"lasttoken": "last", "last": "last", "mean": "mean", "mean_tokens": "mean"}
# vLLM takes these through --hf-overrides. All but the first only say what is allowed here anyway.
OVERRIDES = (
    "classifier_from_token",
    "is_original_qwen3_reranker",
    "is_matryoshka",
    "matryoshka_dimensions",
)


@dataclass(frozen=True)
class Pooling:
    mode: str = "last"
    normalizes: bool = True  # a vector to length one, or a score to a probability
    # A reranker's score is the logit of the last of these, less that of the first if there are two.
    answers: tuple[int | str, ...] = ()
    has_template: bool = False  # whether its inputs go through its chat template
    template_options: Mapping[str, Any] = field(default_factory=dict)
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    pools_prompt: bool = True
    max_len: int = 0  # if it has one of its own
    dimensions: int | None = None


def with_pooling_overrides(settings: EngineConfig) -> EngineConfig:
    """Moves what --hf-overrides says of pooling to the pooler's config."""
    own = {key: settings.hf_overrides[key] for key in OVERRIDES if key in settings.hf_overrides}
    if not own:
        return settings
    dropped = {*own, "architectures"} if "classifier_from_token" in own else own
    others = {key: value for key, value in settings.hf_overrides.items() if key not in dropped}
    return replace(
        settings, hf_overrides=others, pooler_config={**(settings.pooler_config or {}), **own}
    )


def read_pooling(plan: ModelPlan, given: Mapping[str, Any] | None) -> Pooling | None:
    """None for a model that only generates."""
    only_generates = given is None and plan.has_head and not plan.source.pooling
    has_files = (plan.source.folder / "modules.json").exists()
    if only_generates and not has_files:
        return None
    try:
        _refuse_own_attention(plan.config.source)
        own = Pooling(plan.source.pooling) if plan.source.pooling else Pooling()
        return _overruled(_read_or_explain(plan.source.folder) if has_files else own, given or {})
    except StartError as error:
        if not only_generates:
            raise
        logger.warning("It generates, but cannot pool: %s.", error)
        return None


def _refuse_own_attention(source: Any) -> None:
    """Some embedding models are decoders whose own code lets a token see those after it."""
    if "AutoModel" in (getattr(source, "auto_map", None) or ()):
        raise not_implemented("a model's own code (auto_map)")
    if getattr(source, "use_bidirectional_attention", False):
        raise not_implemented("use_bidirectional_attention")


def _read_or_explain(folder: Path) -> Pooling:
    try:
        return _read_files(folder)
    except StartError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartError(
            f"cannot read the sentence-transformers files in {folder} ({first_line(error)}): "
            "fetch them again"
        ) from error


def _read_files(folder: Path) -> Pooling:
    names = (
        "config_sentence_transformers.json",
        "sentence_bert_config.json",
        "tokenizer_config.json",
    )
    general, encoder, tokenizer = (
        read_json(path) if (path := folder / name).exists() else {} for name in names
    )
    if encoder.get("do_lower_case"):
        raise StartError("sentence_bert_config.json: do_lower_case is not implemented")
    prompts = {name: prompt or "" for name, prompt in (general.get("prompts") or {}).items()}
    pooling = Pooling(
        normalizes=False,
        has_template="message" in encoder.get("modality_config", ()),
        template_options=encoder.get("processing_kwargs", {}).get("chat_template", {}),
        prompts=prompts,
        default_prompt=prompts[name] if (name := general.get("default_prompt_name")) else "",
        max_len=int(encoder.get("max_seq_length") or tokenizer.get("model_max_length") or 0),
        dimensions=general.get("truncate_dim"),
    )
    for module in json.loads((folder / "modules.json").read_bytes()):
        kind, path = module["type"].rpartition(".")[2], folder / module["path"] / "config.json"
        if kind == "Pooling":
            own = read_json(path)
            pooling = replace(
                pooling, mode=_mode_in(own), pools_prompt=own.get("include_prompt", True)
            )
        elif kind == "Normalize":
            pooling = replace(pooling, normalizes=True)
        elif kind == "LogitScore":
            own = read_json(path)
            ids = own.get("false_token_id"), own["true_token_id"]
            answers = tuple(token for token in ids if token is not None)
            is_chance = _is_sigmoid(general.get("activation_fn") or "Sigmoid")
            pooling = replace(pooling, answers=answers, has_template=True, normalizes=is_chance)
        elif kind != "Transformer":
            raise StartError(f"modules.json: the module {kind} is not implemented")
    return pooling


def _is_sigmoid(activation: str) -> bool:
    if not activation.endswith(("Sigmoid", "Identity")):
        raise StartError(f"config_sentence_transformers.json: {activation} is not implemented")
    return activation.endswith("Sigmoid")


def _mode_in(own: Mapping[str, Any]) -> str:
    """Older files have a switch for each mode."""
    switches = [key for key, is_on in own.items() if key.startswith("pooling_mode_") and is_on]
    modes = own.get("pooling_mode") or [key.removeprefix("pooling_mode_") for key in switches]
    return _mode(modes if isinstance(modes, str) else " and ".join(modes) or "mean")


def _mode(name: Any) -> str:
    if str(name).lower() not in MODES:
        raise StartError(
            f"pooling by {name} is not implemented, only by the last token or the mean"
        )
    return MODES[str(name).lower()]


def _overruled(pooling: Pooling, given: Mapping[str, Any]) -> Pooling:
    for key, value in given.items():
        if value is None or key in OVERRIDES[1:]:
            continue
        if key in ("pooling_type", "seq_pooling_type"):
            pooling = replace(pooling, mode=_mode(value))
        elif key in ("normalize", "use_activation") and isinstance(value, bool):
            pooling = replace(pooling, normalizes=value)
        elif key == "dimensions" and type(value) is int and value > 0:
            pooling = replace(pooling, dimensions=value)
        elif key == "classifier_from_token" and isinstance(value, list) and len(value) in (1, 2):
            pooling = replace(
                pooling, answers=tuple(value), normalizes=given.get("use_activation") is not False
            )
        else:
            raise StartError(
                f"--pooler-config: {key} {value!r} is not implemented. It takes pooling_type, "
                "normalize and dimensions."
            )
    return pooling
