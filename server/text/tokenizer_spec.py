"""What transformers makes of a tokenizer's files, as plain data that a start can keep."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corelm.model.prepared.cache import PreparedCache
from corelm.model.sources.files import file_stamps

# All that transformers may read to make a tokenizer.
FILES = ("*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt", "additional_chat_templates/*")


@dataclass(frozen=True, kw_only=True)
class TokenizerSpec:
    backend: str  # as in tokenizer.json
    splits_special_tokens: bool
    has_mended_split: bool  # Mistral's, as transformers advises
    class_name: str
    templates: dict[str, str]  # for chat, by name
    named_tokens: dict[str, Any]  # such as bos_token, for templates
    special_tokens: list[str]
    eos_token_id: int | None
    gives_token_types: bool

    def template(self, has_tools: bool) -> str:
        """Empty if there is none."""
        return (has_tools and self.templates.get("tool_use")) or self.templates.get("default", "")


def load_spec(folder: Path, prepared: PreparedCache) -> TokenizerSpec:
    def read(*_: Any) -> TokenizerSpec:
        from corelm.server.text.pretrained import read_spec  # transformers is slow to import

        return read_spec(folder)

    files = [folder] if folder.is_file() else sorted(p for name in FILES for p in folder.glob(name))
    return prepared.remember("tokenizer", read, file_stamps(files))
