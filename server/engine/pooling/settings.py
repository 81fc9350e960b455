"""How a model pools: by its sentence-transformers files, and by vLLM's settings, which win."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import StartError, first_line, not_implemented
from corelm.model.encoders.modules import KINDS, Module
from corelm.model.load.encoder_plan import EncoderPlan
from corelm.model.load.plan import ModelPlan
from corelm.model.sources.files import read_json
from corelm.server.engine.pooling.module_files import (
    check_encoders_transformer,
    check_wiring,
    transformer_file,
)

logger = logging.getLogger(__name__)

MODES = {"lasttoken": "last", "last": "last", "mean": "mean", "mean_tokens": "mean"}
MODES |= {"cls": "cls", "cls_token": "cls"}
GENERAL_FILE = "config_sentence_transformers.json"
# vLLM takes these through --hf-overrides. All but the first only say what is allowed here anyway.
OVERRIDES = (
    "classifier_from_token",
    "is_original_qwen3_reranker",
    "is_matryoshka",
    "matryoshka_dimensions",
)


@dataclass(frozen=True)
class Pooling:
    mode: str = "last"  # empty if its files name none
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
    # These are for encoders.
    is_cross_encoder: bool = False  # its vector is one logit
    lowers_case: bool = False
    modules: tuple[Module, ...] = ()

    @property
    def reranks(self) -> bool:
        return bool(self.answers) or self.is_cross_encoder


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
        pooling = _read_or_explain(plan.source.folder) if has_files else own
        pooling = _overruled(replace(pooling, mode=pooling.mode or "last"), given or {})
        _refuse_encoders_options(pooling)
        return pooling
    except StartError as error:
        if not only_generates:
            raise
        logger.warning("It generates, but cannot pool: %s.", error)
        return None


def read_encoder_pooling(plan: EncoderPlan, given: Mapping[str, Any] | None) -> Pooling:
    """Without its files, an encoder takes the mean, as in sentence-transformers."""
    source, folder = plan.config.source, plan.source.folder
    _refuse_own_code(source)
    pooling = _read_or_explain(folder, is_encoder=True)
    if plan.classifies and not pooling.mode:
        if source.num_labels != 1:
            raise StartError(
                f"a reranker has one label, and this classifier has {source.num_labels}"
            )
        mode = plan.family.classifier_pooling(plan.config)
        pooling = replace(pooling, mode=mode, is_cross_encoder=True)
    if pooling.is_cross_encoder:
        pooling = replace(pooling, normalizes=_gives_probabilities(folder, source))
    elif not pooling.mode:
        pooling = replace(pooling, mode="mean", normalizes=True)
    overruled = _overruled(pooling, given or {})
    if overruled.answers or (pooling.is_cross_encoder and overruled.mode != pooling.mode):
        raise StartError("this encoder's scores come from its own head: leave that setting out")
    if pooling.has_template:
        raise StartError(
            "sentence_bert_config.json: a chat template is not implemented for encoders"
        )
    return overruled


def _gives_probabilities(folder: Path, source: Any) -> bool:
    """Each release of sentence-transformers has saved a cross-encoder's choice in another place."""
    activation = (
        _optional_json(folder / GENERAL_FILE).get("activation_fn")
        or (getattr(source, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(source, "sbert_ce_default_activation_function", None)
    )
    return _is_sigmoid(activation or "Sigmoid")


def _refuse_own_code(source: Any) -> None:
    if "AutoModel" in (getattr(source, "auto_map", None) or ()):
        raise not_implemented("a model's own code (auto_map)")


def _refuse_own_attention(source: Any) -> None:
    """Some embedding models are decoders whose own code lets a token see those after it."""
    _refuse_own_code(source)
    if getattr(source, "use_bidirectional_attention", False):
        raise not_implemented("use_bidirectional_attention")


def _refuse_encoders_options(pooling: Pooling) -> None:
    asked = [f"the module {module.kind}" for module in pooling.modules]
    asked += ["do_lower_case"] * pooling.lowers_case + ["pooling by CLS"] * (pooling.mode == "cls")
    if asked:
        raise StartError(f"{asked[0]} is not implemented for decoders, only for encoders")


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _read_or_explain(folder: Path, is_encoder: bool = False) -> Pooling:
    try:
        if is_encoder:
            check_encoders_transformer(folder)
        return _read_files(folder)
    except StartError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartError(
            f"cannot read the sentence-transformers files in {folder} ({first_line(error)}): "
            "fetch them again"
        ) from error


def _read_files(folder: Path) -> Pooling:
    names = GENERAL_FILE, transformer_file(folder).name, "tokenizer_config.json"
    general, encoder, tokenizer = (_optional_json(folder / name) for name in names)
    prompts = {name: prompt or "" for name, prompt in (general.get("prompts") or {}).items()}
    if (name := general.get("default_prompt_name")) and name not in prompts:
        raise StartError(f"{GENERAL_FILE}: default_prompt_name {name!r} is none of its prompts")
    pooling = Pooling(
        mode="",
        normalizes=False,
        lowers_case=bool(encoder.get("do_lower_case")),
        has_template="message" in encoder.get("modality_config", ()),
        template_options=encoder.get("processing_kwargs", {}).get("chat_template", {}),
        prompts=prompts,
        default_prompt=prompts.get(name, ""),
        max_len=_count(encoder, "max_seq_length") or _count(tokenizer, "model_max_length"),
        dimensions=_count(general, "truncate_dim") or None,
    )
    listed = json.loads(path.read_bytes()) if (path := folder / "modules.json").exists() else []
    for module in listed:
        kind, path = module["type"].rpartition(".")[2], folder / module["path"] / "config.json"
        if not module["type"].startswith("sentence_transformers."):
            raise StartError(f"modules.json: the module {module['type']} is not implemented")
        if pooling.is_cross_encoder:
            raise StartError("modules.json: the module that gives scores must be the last")
        if kind in (*KINDS, "Normalize"):
            check_wiring(module["path"], _optional_json(path))
        if kind == "Pooling":
            own = read_json(path)
            pooling = replace(
                pooling, mode=_mode_in(own), pools_prompt=own.get("include_prompt", True)
            )
        elif kind == "Normalize":
            pooling = replace(pooling, normalizes=True)
        elif kind in KINDS:
            if pooling.normalizes or not pooling.mode:
                raise StartError(f"modules.json: {kind} must follow Pooling, and precede Normalize")
            modules = *pooling.modules, Module(kind, module["path"], own := read_json(path))
            scores = own.get("module_output_name") == "scores"
            pooling = replace(pooling, modules=modules, is_cross_encoder=scores)
        elif kind == "LogitScore":
            own = read_json(path)
            ids = own.get("false_token_id"), own["true_token_id"]
            answers = tuple(token for token in ids if token is not None)
            is_chance = _is_sigmoid(general.get("activation_fn") or "Sigmoid")
            pooling = replace(pooling, answers=answers, has_template=True, normalizes=is_chance)
        elif kind not in ("Transformer", "Dropout"):
            raise StartError(f"modules.json: the module {kind} is not implemented")
    return pooling


def _count(own: Mapping[str, Any], key: str) -> int:
    """0 if it is not set."""
    try:
        if (count := int(own.get(key) or 0)) >= 0:
            return count
    except (ValueError, TypeError, OverflowError):
        pass
    raise StartError(f"the checkpoint's {key} is {own[key]!r}: make it a whole number above 0")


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
            f"pooling by {name} is not implemented, only by CLS, the mean or the last token"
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
