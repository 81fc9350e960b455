"""What transformers makes of a tokenizer's files, as plain data."""

from dataclasses import dataclass
from typing import Any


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

    def template(self, has_tools: bool) -> str:
        """Empty if there is none."""
        return (has_tools and self.templates.get("tool_use")) or self.templates.get("default", "")
