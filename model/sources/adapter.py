"""A LoRA adapter over the source of its base model. Each tensor is merged as it is read."""

import logging
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from corelm.configs.errors import StartError
from corelm.model.sources import source_of
from corelm.model.sources.base import FLOAT_TYPES, Source
from corelm.model.sources.files import ModelFiles, file_stamps
from corelm.model.sources.gguf.location import is_gguf
from corelm.model.sources.lora import MERGE_YOURSELF, TOKEN_ROWS, Lora, LoraSettings, short_name
from corelm.model.sources.safetensors import stated_quantization

logger = logging.getLogger(__name__)

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE_KEY = "base_model_name_or_path"
BY_OVERRIDE = f"""with --hf-overrides '{{"{BASE_KEY}": "NAME"}}'"""
NAME_THE_BASE = f"{BY_OVERRIDE}, or in {SETTINGS}"
EMBEDDING, HEAD = TABLES = "embed_tokens", "lm_head"
OTHER_TABLE = {EMBEDDING: HEAD, HEAD: EMBEDDING}


class AdapterSource(Source):
    weight_files = [WEIGHTS]

    def __init__(self, files: ModelFiles) -> None:
        """It downloads the adapter, whose tensors tell the size of the vocabulary."""
        self.files, raw = files, files.side_config(SETTINGS) or {}
        self.settings = LoraSettings.of(raw)
        self.base = _find_base(files, self.settings)
        self._own_folder = files.download(self.weight_files)
        if not (path := self._own_folder / WEIGHTS).exists():
            raise StartError(
                f"{files.name} has {SETTINGS} but no {WEIGHTS}: save the adapter again with a "
                "current peft"
            )
        self._own_stamps = file_stamps([path])
        self.lora = Lora(path, self.settings)
        text = self.base.config.get("text_config") or self.base.config
        self._base_rows = text.get("vocab_size") if isinstance(text, dict) else None
        self.config = self._changed_config() | {BASE_KEY: self.base.files.name, "adapter": raw}

    @staticmethod
    def claims(files: ModelFiles) -> bool:
        """Weights beside an adapter often hold it already, and must not get it a second time."""
        if files.side_config(SETTINGS) is None:
            return False
        if files.overrides.get(BASE_KEY) or not _has_whole_model(files):
            return True
        logger.warning(
            "%s has full weights, so the adapter beside them is not applied. To apply it, name "
            "its base %s.",
            files.name,
            BY_OVERRIDE,
        )
        return False

    def open(self, skipped: tuple[str, ...]) -> None:
        logger.info(
            "The adapter is merged into %s in float32. Rounding that with --dtype bfloat16 loses "
            "much of a small update.",
            self.base.files.name,
        )
        self.base.open(skipped)
        self.stamps = [*self.base.stamps, *self._own_stamps]
        self.types = dict(self.base.types)
        self._tables = {table: name for name in self.types if (table := _module(name)) in TABLES}
        if EMBEDDING not in self._tables:
            raise StartError(f"{self.base.files.name} lacks the tensor {EMBEDDING}.weight")
        if HEAD not in self._tables and any(map(self._changes, TABLES)):
            outer = "language_model." * self._tables[EMBEDDING].startswith("language_model.")
            self.types[f"{outer}{HEAD}.weight"] = "F32"
        unused = (*map(short_name, skipped), "v_head.")
        self.lora.unread = {n for n in self.lora.unread if not short_name(n).startswith(unused)}
        self._choose_folders()

    def weight_paths(self) -> list[Path]:
        return [*self.base.weight_paths(), self._own_folder / SETTINGS, self.lora.path]

    def close(self) -> None:
        self.base.close()

    def exact_dtype(self) -> torch.dtype:
        return torch.float32

    def tensor(self, name: str, *shape: int, types: tuple[str, ...] = FLOAT_TYPES) -> Tensor:
        module, key = _module(name), name.rpartition(".")[2]
        if module in TABLES and key == "weight":
            return self._table(name, module, *shape)
        tensor = self.base.tensor(name, *shape, types=types)
        if self.lora.has(module, key):  # by modules_to_save, or a trained bias
            tensor = self.lora.read(module, key, *shape)
        if key == "bias":
            return self.lora.merged_bias(module, tensor)
        return self.lora.merged_weight(module, tensor) if len(shape) == 2 else tensor

    def refuse_leftovers(self) -> None:
        self.base.refuse_leftovers()
        if self.lora.unread:
            raise StartError(
                f"the adapter has the tensor {min(self.lora.unread)}, for which "
                f"{self.base.files.name} has no place: if that is its base, {MERGE_YOURSELF}"
            )

    def _changes(self, table: str) -> bool:
        return self.lora.has_update(table) or self.lora.has(table, "weight", TOKEN_ROWS)

    def _changed_config(self) -> dict[str, Any]:
        """The memory plan must count two tables wherever they may come to differ."""
        config, changes = self.base.config, {}
        saved = [self.lora.shape(t, "weight")[0] for t in TABLES if self.lora.has(t, "weight")]
        ids = [index for table in TABLES for index in self.settings.token_ids(table)]
        if saved or (ids and self._base_rows):
            changes["vocab_size"] = saved[0] if saved else max(self._base_rows or 0, max(ids) + 1)
        if any(map(self._changes, TABLES)):
            changes["tie_word_embeddings"] = False
        if isinstance(text := config.get("text_config"), dict):
            return config | changes | {"text_config": text | changes}
        return config | changes

    def _table(self, name: str, table: str, rows: int, width: int) -> Tensor:
        """As in peft, an update to one of two tied tables leaves the other as it was."""
        shape = self._base_rows or rows, width
        if not any(map(self._changes, TABLES)):
            return self.base.tensor(name, *shape)
        other, is_tied = OTHER_TABLE[table], self._is_tied(*shape)
        name = self._tables.get(table) or self._tables[EMBEDDING]
        weight = self.base.tensor(name, *shape)
        if self.lora.has(table, "weight"):
            weight = self.lora.read(table, "weight", rows, width)
            self.lora.skip_copies(table)
        elif is_tied and self.lora.has(other, "weight") and not self._is_a_copy(other):
            weight = self.lora.read(other, "weight", rows, width)
        trained = other if is_tied and not self.lora.has(table, TOKEN_ROWS) else table
        ids = self.settings.token_ids(trained) if self.lora.has(trained, TOKEN_ROWS) else []
        if {*range(len(weight), rows)} - {*ids} or not all(0 <= index < rows for index in ids):
            raise StartError(
                f"the adapter has added tokens, but peft did not save their rows of {table}: train "
                f"it with {table} in modules_to_save, or save the trainer's merged model"
            )
        weight = weight[:rows]
        if ids:
            weight = pad(weight, (0, 0, 0, rows - len(weight))).float()
            weight[ids] = self.lora.read(trained, TOKEN_ROWS, len(ids), width).float()
        return self.lora.merged_weight(table, weight)

    def _is_tied(self, *shape: int) -> bool:
        """In the base. As in transformers, a stored head that differs overrules the config."""
        places = self.base.config, self.base.config.get("text_config") or {}
        if HEAD not in self._tables:
            return True
        is_stated = any(place.get("tie_word_embeddings") for place in places)
        return is_stated and torch.equal(
            *(self.base.tensor(n, *shape) for n in self._tables.values())
        )

    def _is_a_copy(self, table: str) -> bool:
        """peft trains a copy of a module in modules_to_save, which is tied to nothing."""
        is_saved = any(name.endswith(table) for name in self.settings.modules_to_save or ())
        return is_saved and not self.settings.ensure_weight_tying

    def _choose_folders(self) -> None:
        def has(*names: str) -> bool:
            return any((self._own_folder / name).exists() for name in names)

        has_tokenizer = has("tokenizer.json", "vocab.json", "tokenizer.model")
        has_settings = has("generation_config.json", "modules.json")
        self.folder = self._own_folder if has_settings else self.base.folder
        self.tokenizer_folder = self._own_folder if has_tokenizer else self.base.tokenizer_folder
        if not has_tokenizer and has("chat_template.jinja", "tokenizer_config.json"):
            raise StartError(
                f"{self.files.name} has a tokenizer's settings or template, but no tokenizer.json: "
                "copy the tokenizer's other files from the base model"
            )


def _module(name: str) -> str:
    return short_name(name).rpartition(".")[0]


def _has_whole_model(files: ModelFiles) -> bool:
    return "config.json" in files.names and any(
        fnmatch(name, "model*.safetensors") for name in files.names if "/" not in name
    )


def _find_base(files: ModelFiles, settings: LoraSettings) -> Source:
    named = files.overrides.get(BASE_KEY)
    if name := named or settings.base_model_name_or_path:
        is_folder = ModelFiles(str(name)).is_local
        revision = None if named or is_folder else settings.revision
        base = ModelFiles(str(name), revision, files.download_dir)
    else:
        raise StartError(f"{files.name} is an adapter that names no base: do so {NAME_THE_BASE}")
    about = f"the adapter's base model {base.name}"
    if base.is_local and not base.path.exists():
        raise StartError(f"{about} is not on this machine: name it {NAME_THE_BASE}")
    try:
        if is_gguf(base):
            raise StartError("no adapter is merged into a GGUF file, so use its safetensors")
        is_adapter = base.side_config(SETTINGS) is not None and not _has_whole_model(base)
        method = None if is_adapter else stated_quantization(base).get("quant_method")
        source = None if method or is_adapter else source_of(base, but=AdapterSource)
    except StartError as error:
        raise StartError(f"{about}: {error}. Or name another {NAME_THE_BASE}") from error
    if is_adapter:
        raise StartError(f"{about} is an adapter too: {MERGE_YOURSELF}")
    if not source or source.quantization:
        raise StartError(
            f"{about} is quantized with {source.quantization if source else method}: name the "
            f"unquantized model {NAME_THE_BASE}. --quantization makes the merged model small."
        )
    return source
