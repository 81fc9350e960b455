"""Text to tokens and back."""

import threading
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import RequestError, StartError, first_line
from corelm.configs.model import ModelConfig
from corelm.model.load.hub import find_model, read_json

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
# Encoding takes hundreds of bytes for each token, so long texts take turns.
LONG_TEXT, LONG_TEXT_TURN = 16 << 10, threading.Lock()
MOST_CHARACTERS_PER_TOKEN = 12  # on average; prose has about 5


class Tokenizer:
    """Safe to use from any thread."""

    def __init__(self, folder: Path, model_config: Any = None) -> None:
        """Without `model_config`, transformers reads config.json itself, more strictly."""
        # Without its files, transformers would make up an empty vocabulary.
        if not any((folder / name).exists() for name in TOKENIZER_FILES):
            raise StartError(f"{folder} has no tokenizer.json: copy it from the base model")
        try:
            self.pretrained: Any = AutoTokenizer.from_pretrained(
                folder, config=model_config, trust_remote_code=False
            )
            self.backend: tokenizers.Tokenizer = self.pretrained.backend_tokenizer
        except Exception as error:  # transformers raises many types
            _name_unreadable_file(folder)
            raise StartError(
                f"cannot load tokenizer.json and tokenizer_config.json in {folder}: "
                f"{first_line(error)}"
            ) from error
        self.backend.no_truncation()
        self.backend.no_padding()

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

    def special_among(self, texts: Collection[str]) -> dict[int, str]:
        return {token_id: name for token_id, name in self._special.items() if name in texts}

    @cached_property
    def _special(self) -> dict[int, str]:
        added = self.backend.get_added_tokens_decoder()
        return {token_id: token.content for token_id, token in added.items() if token.special}


def _name_unreadable_file(folder: Path) -> None:
    """transformers does not say which file it failed on. It takes plain UTF-8 only."""
    for name in ("tokenizer", "tokenizer_config", "special_tokens_map", "added_tokens", "vocab"):
        if (path := folder / f"{name}.json").exists():
            read_json(path, encoding="utf-8")


def load_tokenizer(model_folder: Path, settings: EngineConfig, config: ModelConfig) -> Tokenizer:
    if settings.tokenizer in (None, settings.model):
        return Tokenizer(model_folder, config.source)
    return Tokenizer(find_model(str(settings.tokenizer), None, settings.download_dir, False))
