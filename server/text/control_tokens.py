"""Keeps what others wrote as text, even where it spells a token that structures a prompt."""

import re
from collections.abc import Collection, Iterable
from itertools import groupby
from typing import Any

from corelm.server.text.tokenizer import TOKEN_BREAK, Tokenizer

# A tokenizer may also add tokens for ordinary text, such as runs of spaces and HTML's tags.
CONTROL_FORM = re.compile(r"<[|\uff5c].*>|</?(think|tool_\w+)>")
BRACKETED = re.compile(r"<.*>|\[.*\]")


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        added = tokenizer.backend.get_added_tokens_decoder().items()
        named = set(tokenizer.spec.special_tokens)
        self.ids = {
            token.content: token_id
            for token_id, token in added
            if token.special
            or token.content in named
            or CONTROL_FORM.fullmatch(token.content)
            or (BRACKETED.fullmatch(token.content) and token.content in template)
        }
        self._pattern = re.compile(f"(?s)(?=({_any_of(self.ids) or '(?!)'})).")

    def escape(self, value: Any, kept: Collection[str] = ()) -> Any:
        """A copy of a text or of JSON, of which only the `kept` tokens can be encoded as such."""
        if isinstance(value, str):
            return self._pattern.sub(lambda at: at[0] + TOKEN_BREAK * (at[1] not in kept), value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item, kept) for key, item in value.items()}
        return [self.escape(item, kept) for item in value] if isinstance(value, list) else value

    def at_start(self, text: str) -> str | None:
        return found[1] if (found := self._pattern.match(text)) else None


def _any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of them. As a tree, it is as quick for a thousand as for one."""
    runs = groupby(sorted(texts), lambda text: text[:1])
    branches = [first and re.escape(first) + _any_of(t[1:] for t in run) for first, run in runs]
    return f"(?:{'|'.join(reversed(branches))})" if len(branches) > 1 else "".join(branches)
