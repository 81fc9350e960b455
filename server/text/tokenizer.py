"""Text to tokens and back."""

import secrets
import string
import threading
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import tokenizers
from tokenizers import pre_tokenizers

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import RequestError
from corelm.model.load.plan import ModelPlan
from corelm.model.prepared.cache import NO_CACHE, PreparedCache
from corelm.model.sources import tokenizer_folder
from corelm.server.text.tokenizer_spec import load_spec

# Encoding takes hundreds of bytes for each token, so long texts take turns.
LONG_TEXT, LONG_TEXT_TURN = 16 << 10, threading.Lock()
# Encodes as nothing, and no token spans it. Letters pass unchanged through any template's filters.
TOKEN_BREAK = "".join(secrets.choice(string.ascii_lowercase) for _ in range(16))


class Tokenizer:
    """Safe to use from any thread."""

    def __init__(self, folder: Path, prepared: PreparedCache = NO_CACHE) -> None:
        """`folder` may be a GGUF file."""
        spec = load_spec(folder, prepared)
        self.backend = tokenizers.Tokenizer.from_str(spec.backend)
        self.backend.encode_special_tokens = spec.splits_special_tokens
        self.folder, self.spec = folder, replace(spec, backend="")
        self.chat_template = spec.template(has_tools=True)
        self.backend.no_truncation()
        self.backend.no_padding()
        steps = self.backend.pre_tokenizer, pre_tokenizers.Split(TOKEN_BREAK, "removed")
        self.backend.pre_tokenizer = pre_tokenizers.Sequence([s for s in steps if s is not None])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(self.encoding(text, add_special_tokens).ids)

    def encoding(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                "the text holds half a surrogate pair: send valid Unicode", "prompt"
            ) from error
        # The library releases the GIL only in its calls for batches.
        with LONG_TEXT_TURN if len(text) > LONG_TEXT else nullcontext():
            return self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]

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


def load_tokenizer(plan: ModelPlan, settings: EngineConfig) -> Tokenizer:
    return Tokenizer(tokenizer_folder(plan.source, settings), plan.prepared)
