"""Text to tokens and back."""

import secrets
import string
import threading
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, pre_tokenizers
from transformers import AutoConfig, AutoTokenizer

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import RequestError, StartError, first_line
from corelm.model.load.hub import find_model, read_json

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
# Encoding takes hundreds of bytes for each token, so long texts take turns.
LONG_TEXT, LONG_TEXT_TURN = 16 << 10, threading.Lock()
MOST_CHARACTERS_PER_TOKEN = 12  # on average; prose has about 5
# Encodes as nothing, and no token spans it. Letters pass unchanged through any template's filters.
TOKEN_BREAK = "".join(secrets.choice(string.ascii_lowercase) for _ in range(16))


class Tokenizer:
    """Safe to use from any thread."""

    def __init__(self, folder: Path) -> None:
        # Without its files, transformers would make up an empty vocabulary.
        if not any((folder / name).exists() for name in TOKENIZER_FILES):
            raise StartError(f"{folder} has no tokenizer.json: copy it from the base model")
        try:
            self.pretrained = load_pretrained(folder)
            self.backend: tokenizers.Tokenizer = self.pretrained.backend_tokenizer
        except Exception as error:  # transformers raises many types
            _name_unreadable_file(folder)
            raise StartError(
                f"cannot load tokenizer.json and tokenizer_config.json in {folder}: "
                f"{first_line(error)}"
            ) from error
        self.backend.no_truncation()
        self.backend.no_padding()
        steps = self.backend.pre_tokenizer, pre_tokenizers.Split(TOKEN_BREAK, "removed")
        self.backend.pre_tokenizer = pre_tokenizers.Sequence([s for s in steps if s is not None])

    @property
    def chat_template(self) -> str:
        """The chat template, or the one for tools if there are several. Empty if there is none."""
        return (
            str(self.pretrained.get_chat_template(tools=[]))
            if self.pretrained.chat_template
            else ""
        )

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                "the text holds half a surrogate pair: send valid Unicode"
            ) from error
        # The library releases the GIL only in its calls for batches.
        with LONG_TEXT_TURN if len(text) > LONG_TEXT else nullcontext():
            [encoding] = self.backend.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
        return list(encoding.ids)

    def affordable_end(self, text: str, tokens: int) -> str:
        """The whole text if it may fit in `tokens`, else an end of it that is still too long.

        This bounds the memory that encoding a huge text would take.
        """
        text = text[-max(tokens * MOST_CHARACTERS_PER_TOKEN, 4 * LONG_TEXT) :]
        start, count = len(text), 0
        while start > 0 and len(text) > LONG_TEXT and count < tokens * 1.1:  # cuts add a few
            start, end = max(0, start - LONG_TEXT), start
            count += len(self.encode(text[start:end], add_special_tokens=False))
        return text[start:] if count else text

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self.backend.decode(token_ids, skip_special_tokens=False))

    def has_special(self, token_ids: Sequence[int]) -> bool:
        return not self._special.keys().isdisjoint(token_ids)

    def special_among(self, texts: Collection[str]) -> dict[int, str]:
        return {token_id: name for token_id, name in self._special.items() if name in texts}

    @cached_property
    def _special(self) -> dict[int, str]:
        added = self.backend.get_added_tokens_decoder()
        return {token_id: token.content for token_id, token in added.items() if token.special}


def load_pretrained(folder: Path) -> Any:
    """transformers' tokenizer for the folder, with the mended split if it warns of Mistral's."""
    options = {"config": _class_config(folder), "trust_remote_code": False}
    pretrained: Any = AutoTokenizer.from_pretrained(folder, fix_mistral_regex=True, **options)
    backend = pretrained.backend_tokenizer
    is_patched = getattr(backend, "fix_mistral_regex", False)
    if is_patched and not isinstance(backend.decoder, decoders.ByteLevel):  # another vocabulary
        pretrained = AutoTokenizer.from_pretrained(folder, fix_mistral_regex=False, **options)
    # transformers 4 saved the template of a model with several parts only for its processor.
    if not pretrained.chat_template and (path := folder / "chat_template.json").exists():
        pretrained.chat_template = read_json(path).get("chat_template")
    return pretrained


def _class_config(folder: Path) -> Any:
    """The keys of the whole model's config that choose the tokenizer's class. The others may be
    valid only with --hf-overrides."""
    raw = read_json(path) if (path := folder / "config.json").exists() else {}
    keys = {key: raw[key] for key in ("model_type", "model_name", "tokenizer_class") if key in raw}
    return AutoConfig.for_model(**keys) if "model_type" in keys else None


def _name_unreadable_file(folder: Path) -> None:
    """transformers does not say which file it failed on. It takes plain UTF-8 only."""
    for name in ("tokenizer", "tokenizer_config", "special_tokens_map", "added_tokens", "vocab"):
        if (path := folder / f"{name}.json").exists():
            read_json(path, encoding="utf-8")


def tokenizer_folder(model_folder: Path, settings: EngineConfig) -> Path:
    if settings.tokenizer in (None, settings.model):
        return model_folder
    return find_model(str(settings.tokenizer), None, settings.download_dir, False)


def load_tokenizer(model_folder: Path, settings: EngineConfig) -> Tokenizer:
    return Tokenizer(tokenizer_folder(model_folder, settings))
