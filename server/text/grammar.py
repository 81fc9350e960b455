"""Grammars for llguidance: put together from parts, then compiled for a model's vocabulary."""

import json
import threading
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from tokenizers import Tokenizer

from corelm.configs.errors import RequestError, first_line
from corelm.configs.structured_outputs import StructuredOutputsParams
from corelm.model.sampling.bitmask import Bitmask, words
from corelm.server.text.json_schema import ONE_OF_ADVICE, enforceable

MAX_GRAMMAR_BYTES = 1 << 20
ANY_TEXT = "/(?s:.*)/"
# Forcing allows only the tokenizer's own spelling of a text, which may not decode to that text.
OPTIONS = '%llguidance {"no_forcing": true}'
# llguidance's defaults end a reply that recurses a thousand times. A slow mask delays no one else.
LIMITS: dict[str, Any] = {
    "max_items_in_row": 1 << 20,
    "step_max_items": 1 << 26,
    "step_lexer_fuel": 1 << 23,
}
# One optional space after a comma or colon, and no other: a model cannot loop on whitespace.
JSON_STYLE = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ?",
    "key_separator": ": ?",
}


def literal(text: str) -> str:
    """Text as a string of Lark, or of JSON."""
    return json.dumps(text, ensure_ascii=False)


class Grammar:
    """A Lark grammar under construction. Each method adds a part and returns how to refer to it."""

    def __init__(self, param: str) -> None:
        self.param = param  # the request field that errors name
        self.start = ""
        self.has_own_end = False  # as JSON has; a regular expression may rely on a stop string
        self.rules: list[str] = []
        self._parts: list[dict[str, Any]] = []
        self._bytes = 0
        self._numbers = count()

    @classmethod
    def of(cls, rule: StructuredOutputsParams, param: str) -> "Grammar":
        grammar = cls(param)
        grammar.start = grammar.structured(rule)
        grammar.has_own_end = rule.regex is None and rule.grammar is None
        return grammar

    def json_schema(self, schema: str | dict[str, Any]) -> str:
        try:
            parsed = json.loads(schema) if isinstance(schema, str) else schema
            prepared = enforceable({**parsed}, self.param)
        except RequestError:
            raise
        except (ValueError, TypeError, RecursionError) as error:
            raise RequestError(f"{self.param}: a schema is a JSON object", self.param) from error
        style = JSON_STYLE | {"coerce_one_of": prepared.is_proven}
        if prepared.has_free_keys:  # "\u0061" would pass for another key than "a", with any value
            style["json_allowed_escapes"] = 'nrbtf"\\'
        return self._add({"json_schema": prepared.schema | {"x-guidance": style}})

    def structured(self, rule: StructuredOutputsParams) -> str:
        if rule.json is not None or rule.json_object:
            return self.json_schema({"type": "object"} if rule.json is None else rule.json)
        try:
            if rule.regex is not None:
                part = json.loads(grammar_from("regex", rule.regex))["grammars"][0]
            elif rule.choice is not None:
                # As one terminal, any number of choices is one item for the parser.
                choices = " | ".join(map(literal, rule.choice))
                part = {"lark_grammar": f"start: CHOICE\nCHOICE: {choices}"}
            else:
                part = {"lark_grammar": grammar_from("grammar", rule.grammar or "")}
        except ValueError as error:
            raise RequestError(f"{self.param}: {first_line(error)}", self.param) from error
        return self._add(part)

    def reserve_rule(self) -> str:
        """The name of a rule that is yet to be given, and may refer to itself."""
        return f"rule_{next(self._numbers)}"

    def rule(self, body: str, name: str = "") -> str:
        name = name or self.reserve_rule()
        self.rules.append(f"{name}: {body}")
        return name

    def terminal(self, body: str) -> str:
        return self.rule(body, self.reserve_rule().upper())

    def serialize(self) -> str:
        lark = "\n".join([OPTIONS, f"start: {self.start}", *self.rules])
        self._count(lark)
        return json.dumps({"grammars": [{"name": "main", "lark_grammar": lark}, *self._parts]})

    def _count(self, part: Any) -> None:
        self._bytes += len(json.dumps(part))
        if self._bytes > MAX_GRAMMAR_BYTES:
            raise RequestError(f"{self.param} is at most {MAX_GRAMMAR_BYTES} bytes", self.param)

    def _add(self, part: dict[str, Any]) -> str:
        self._count(part)
        self._parts.append(part | {"name": f"part{len(self._parts)}"})
        return f"@{self._parts[-1]['name']}"


class CompiledGrammar(NamedTuple):
    matcher: LLMatcher  # in its initial state; each sequence takes a copy
    first_mask: Bitmask


@dataclass
class GrammarCompiler:
    """Safe to use from any thread. Its index of the vocabulary is large, and built on first use."""

    tokenizer: Tokenizer
    vocab_size: int
    eos_token_ids: Collection[int]
    turns: threading.Semaphore  # bounds the threads that compile at once
    _index: LLTokenizer | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def compile(self, grammar: Grammar) -> CompiledGrammar:
        text = grammar.serialize()
        try:
            with self._lock:
                self._index = self._index or self._build_index()
        except ValueError as error:
            raise RequestError(
                f"grammars cannot use this tokenizer: {first_line(error)}"
            ) from error
        limits = LLParserLimits(verbose_errors=False, **LIMITS)
        with self.turns:
            matcher = LLMatcher(self._index, text, log_level=0, limits=limits)
            return CompiledGrammar(matcher, next_mask(matcher, self.vocab_size, grammar.param))

    def _build_index(self) -> LLTokenizer:
        """It must hold every token, even those that the model has no row for."""
        size = max(self.vocab_size, max(self.tokenizer.get_vocab().values()) + 1)
        return LLTokenizer(self.tokenizer.to_str(), size, sorted(self.eos_token_ids))


def next_mask(matcher: LLMatcher, vocab_size: int, param: str | None = None) -> Bitmask:
    mask = np.frombuffer(matcher.compute_bitmask(), np.int32)
    if matcher.is_error():
        problem = " ".join(matcher.get_error().split())[:300]
        if "coerce_one_of" in problem:
            problem = f"a value may match two branches of a oneOf: {ONE_OF_ADVICE}"
        raise RequestError(f"{param or 'the grammar'} cannot be enforced: {problem}", param)
    mask = mask[: words(vocab_size)]
    if spare := -vocab_size % 32:  # bits of the last word, for tokens that the model lacks
        mask = mask.copy()
        mask[-1] &= (1 << 32 - spare) - 1
    return mask
