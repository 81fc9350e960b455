"""A LoRA adapter as peft saves it: its settings, its tensors, and what they do to a weight."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, PositiveInt, ValidationError
from safetensors import safe_open
from torch import Tensor

from corelm.configs.errors import StartError, first_line

MERGE_YOURSELF = "merge it with peft's merge_and_unload, and serve the result"
# The tensors tell which modules were trained, and the rest of these bear only on training.
HARMLESS_KEYS = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
HARMLESS_KEYS |= {"bias", "lora_bias", "use_dora", "lora_dropout", "inference_mode"}
HARMLESS_KEYS |= {"auto_mapping", "peft_version", "runtime_config", "megatron_core"}
HARMLESS_KEYS |= {"qalora_group_size", "eva_config", "loftq_config", "corda_config"}
HARMLESS_KEYS |= {"velora_config"}
HARMLESS_KEYS |= {"fan_in_fan_out"}  # peft turns it off for the layers that our families have
FOLLOWED_VALUES = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM", "FEATURE_EXTRACTION"),
    # The others, such as pissa, also change the base's weights.
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
# A tensor's name in the file: its module, and its role there.
TENSOR_NAME = re.compile(
    r"(?:base_model\.model\.)?(.+?)\.(?:token_adapter\.)?(?:base_layer\.)?"
    r"(lora_\w+(?:\.weight|\.bias)?|(?:original_module\.|modules_to_save\.)?\w+)"
)
TOKEN_ROWS = "trainable_tokens_delta"  # they replace the table's rows, despite the name


class LoraSettings(BaseModel):
    """The keys of adapter_config.json that we use."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    ensure_weight_tying: bool = False

    @classmethod
    def of(cls, raw: dict[str, Any]) -> "LoraSettings":
        """Any other key that is set may change the result, so it is refused."""
        unknown = sorted(raw.keys() - cls.model_fields.keys() - HARMLESS_KEYS)
        for key in (*FOLLOWED_VALUES, *unknown):
            if (value := raw.get(key)) not in FOLLOWED_VALUES.get(key, (None, False, [], {})):
                raise StartError(
                    f"adapter_config.json: {key} {value} is not implemented: {MERGE_YOURSELF}"
                )
        try:
            return cls.model_validate(raw)
        except ValidationError as error:
            fault = error.errors()[0]
            raise StartError(f"adapter_config.json: {fault['loc'][0]}: {fault['msg']}") from error

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = _by_pattern(self.rank_pattern, module, self.r)
        alpha = _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def token_ids(self, table: str) -> list[int]:
        ids = self.trainable_token_indices or []
        if isinstance(ids, dict):
            return next((own for name, own in ids.items() if name.endswith(table)), [])
        return ids


class Lora:
    """Modules go by `short_name`. It knows which tensors were never asked for."""

    def __init__(self, path: Path, settings: LoraSettings) -> None:
        self.path, self.settings = path, settings
        try:
            with safe_open(path, "pt") as file:
                self._shapes = {n: tuple(file.get_slice(n).get_shape()) for n in file.offset_keys()}
        except Exception as error:  # the library's own, or an OSError
            raise StartError(
                f"{path} is missing, cut off or damaged ({first_line(error)}): fetch it again"
            ) from error
        if not self._shapes:
            raise StartError(f"{path} holds no tensors: save the adapter again")
        self.unread = set(self._shapes)
        self._names: dict[tuple[str, str], str] = {}
        self._modules: dict[str, str] = {}  # as peft names them, which its patterns match
        for name in self._shapes:
            if match := TENSOR_NAME.fullmatch(name.replace("_orig_mod.", "")):
                module, role = match.groups()
                role = role.replace("vector.weight", "vector")  # as older releases have it
                self._names[short_name(module), role] = name
                self._modules[short_name(module)] = module

    def has(self, module: str, *roles: str) -> bool:
        return any((module, role) in self._names for role in roles)

    def has_update(self, module: str) -> bool:
        return self.has(module, "lora_A.weight", "lora_embedding_A")

    def shape(self, module: str, role: str) -> tuple[int, ...]:
        return self._shapes[self._names[module, role]]

    def read(self, module: str, role: str, *shape: int) -> Tensor:
        if not self.has(module, role):
            raise StartError(f"{self.path} lacks the {role} of {module}: save the adapter again")
        name = self._names[module, role]
        if self._shapes[name] != shape:
            raise StartError(
                f"the adapter's tensor {name} has shape {[*self._shapes[name]]}, but its settings "
                f"and its base call for {[*shape]}: was it trained on this base?"
            )
        self.unread.discard(name)
        with safe_open(self.path, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def skip_copies(self, module: str) -> None:
        """peft saves a resized table in modules_to_save three times, one of them untrained."""
        roles = "original_module.weight", "modules_to_save.weight"
        self.unread -= {self._names.get((module, role)) for role in roles}

    def merged_weight(self, module: str, weight: Tensor) -> Tensor:
        """In float32, because bfloat16 would lose much of a small update."""
        if not self.has_update(module):
            return weight
        rank, scale = self.settings.rank_and_scale(self._modules[module])
        merged = weight.to(torch.float32, copy=True)
        is_embedding = self.has(module, "lora_embedding_A")
        product = merged.T if is_embedding else merged  # a view, as [outputs, inputs]
        role = "lora_embedding_{}" if is_embedding else "lora_{}.weight"
        down = self.read(module, role.format("A"), rank, product.shape[1]).float()
        up = self.read(module, role.format("B"), len(product), rank).float()
        product.addmm_(up, down, alpha=scale)
        if self.has(module, "lora_magnitude_vector"):  # DoRA
            lengths = self.read(module, "lora_magnitude_vector", len(product)).float()
            product *= (lengths / product.norm(dim=1))[:, None]
        return merged

    def merged_bias(self, module: str, bias: Tensor) -> Tensor:
        if not self.has(module, "lora_B.bias"):
            return bias
        _, scale = self.settings.rank_and_scale(self._modules[module])
        return bias.float() + scale * self.read(module, "lora_B.bias", *bias.shape).float()


def short_name(name: str) -> str:
    """Without the outer modules, which differ between a model's classes and its checkpoints."""
    return re.sub(r"^(base_model\.|model\.|language_model\.)+", "", name)


def _by_pattern(patterns: dict[re.Pattern[str], Any] | None, module: str, default: Any) -> Any:
    matches = (
        v for k, v in (patterns or {}).items() if re.match(rf"(.*\.)?({k.pattern})$", module)
    )
    return next(matches, default)
