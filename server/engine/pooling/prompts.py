"""From a text, or from a query and a document, to token ids that fit the context."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tokenizers import Encoding

from corelm.configs.errors import RequestError
from corelm.server.text.long_texts import MOST_CHARACTERS_PER_TOKEN
from corelm.server.text.tokenizer import LONG_TEXT, Tokenizer

Input = str | Sequence[int]


class Truncation(NamedTuple):
    """vLLM's truncate_prompt_tokens and truncation_side."""

    tokens: int | None = None  # -1 for as many as fit
    side: str = "right"  # that is cut off
    per_document: int | None = None  # max_tokens_per_doc; with it, documents are also cut to fit

    def for_documents(self) -> "Truncation":
        return self._replace(tokens=self.tokens or -1) if self.per_document else self


class PromptFitter:
    """Special tokens and templates stay whole, because the last token is the one that counts."""

    def __init__(self, tokenizer: Tokenizer, max_len: int, truncation: Truncation) -> None:
        tokens, side, self.per_document = truncation
        if not (tokens is None or tokens == -1 or 1 <= tokens <= max_len):
            name = "truncate_prompt_tokens"
            raise RequestError(f"{name} must be -1, or from 1 to {max_len}", name)
        self.tokenizer, self.may_cut, self.keeps_end = tokenizer, bool(tokens), side == "left"
        self.limit = tokens if tokens and tokens > 0 else max_len

    def single(self, given: Input, adds_special: bool) -> list[int]:
        ids = (
            self.tokenizer.encode(self._affordable(given), adds_special)
            if isinstance(given, str)
            else [*given]
        )
        if len(ids) <= self.limit:
            return ids
        special, around = (self.tokenizer.encode(text, adds_special) for text in ("", "a"))
        before = next((i for i, own in enumerate(special) if own != around[i]), len(special))
        end = len(ids) - len(special) + before
        if [*ids[:before], *ids[end:]] != special:  # token ids may come without them
            special, before, end = [], 0, len(ids)
        self._require_room(len(ids), len(special))
        body = ids[before:end]
        return [*special[:before], *self._cut(body, self.limit - len(special)), *special[before:]]

    def pair(self, join: Callable[[str], str], document: str, adds_special: bool) -> list[int]:
        """`join` makes the whole prompt of a document. Only the document is ever cut."""
        document = self._affordable(document)
        while (
            len(ids := self.tokenizer.encode(self._whole(join(document)), adds_special))
            > self.limit
        ):
            own = self.tokenizer.encode(document, add_special_tokens=False)
            self._require_room(len(ids), len(ids) - len(own))
            kept = self.tokenizer.decode(self._cut(own, len(own) - (len(ids) - self.limit)))
            document = self._cut(document, min(len(kept), len(document) - 1))
        return ids

    def typed_pair(self, query: Encoding, document: str) -> Encoding:
        """For a cross-encoder, with token types. Only the document is ever cut."""
        backend, own = self.tokenizer.backend, self.encoding(self._affordable(document))
        fixed = len(query) + backend.num_special_tokens_to_add(is_pair=True)
        length = min(len(own), self.per_document or len(own))
        if fixed + length > self.limit:
            self._require_room(fixed + length, fixed)
        # By halves, since a cut keeps the rest in pieces of that length, each to join the query.
        while (length := min(length, self.limit - fixed)) < len(own):
            kept = max(length, len(own) // 2)
            own.truncate(kept, direction="left" if self.keeps_end else "right")
        return backend.post_process(query, own)

    def encoding(self, text: str) -> Encoding:
        """Without special tokens."""
        return self.tokenizer.encoding(self._whole(text), add_special_tokens=False)

    def shortened(self, document: str) -> str:
        """To its own limit, if there is one."""
        if not self.per_document:
            return document
        document = self._affordable(document)
        if len(self.encoding(document)) <= self.per_document:
            return document
        spans = self.tokenizer.backend.encode(document, add_special_tokens=False).offsets
        kept = self._cut(spans, self.per_document)
        return document[kept[0][0] :] if self.keeps_end else document[: kept[-1][1]]

    def _cut(self, items: Any, count: int) -> Any:
        return items[max(0, len(items) - count) :] if self.keeps_end else items[:count]

    def _affordable(self, text: str) -> str:
        """Encoding takes much memory, so what cannot fit is dropped or refused first."""
        most = max(self.limit * MOST_CHARACTERS_PER_TOKEN, 4 * LONG_TEXT)
        if len(text) > most and not self.may_cut:
            raise self._too_long(f"{len(text)} characters")
        return self._cut(text, most)

    def _whole(self, prompt: str) -> str:
        if len(prompt) > 2 * max(self.limit * MOST_CHARACTERS_PER_TOKEN, 4 * LONG_TEXT):
            raise RequestError("the query is too long for this model: shorten it", "query")
        return prompt

    def _require_room(self, length: int, uncuttable: int = 0) -> None:
        if uncuttable >= self.limit:
            raise RequestError(
                f"{uncuttable} tokens cannot be truncated, and {self.limit} are allowed: shorten "
                "the query or instruction, or allow more",
                "truncate_prompt_tokens",
            )
        if length > self.limit and not self.may_cut:
            raise self._too_long(f"{length} tokens")

    def _too_long(self, size: str) -> RequestError:
        return RequestError(
            f"this model's maximum context length is {self.limit} tokens, and it has {size}: "
            "shorten it, or set truncate_prompt_tokens to -1",
            "input",
        )
