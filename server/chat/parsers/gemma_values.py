"""The values of Gemma 4's calls. They differ from JSON in two ways: keys are bare, and a string
stands between two marks, with no escapes. JSON is read as well, anywhere."""

import json
import re
from typing import Any

from corelm.server.chat.parsers.loose_json import BrokenError, LooseJson, escaped
from corelm.server.chat.parsers.parameters import (
    OBJECT_RULES,
    is_well_formed,
    members_rule,
)
from corelm.server.chat.parsers.reader import SPACE, Reading
from corelm.server.chat.parsers.value_grammar import COMMA, ValueGrammar, stated
from corelm.server.chat.parsers.xml_values import text_pattern
from corelm.server.schema import Json
from corelm.server.text.grammar import ANY_TEXT, Grammar, literal
from corelm.server.text.schema_options import Option

QUOTE = '<|"|>'
NOT_IN_KEYS = ":,{}[]<\"'\n"
BARE_KEY = r"""[^\s:,{}\[\]<"']+"""


def written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(written, value))}]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else json.dumps(value)


class GemmaValue(LooseJson):
    quotes = (QUOTE, *LooseJson.quotes)

    def _name(self) -> Reading[None]:
        reader = self._reader
        if (yield from reader.sees(*self.quotes)):
            return (yield from self._string())
        key = yield from reader.take_until(NOT_IN_KEYS)
        if not (key and (yield from reader.sees(":"))):
            raise BrokenError
        return self._put(literal(key.rstrip(SPACE)))

    def _string(self) -> Reading[None]:
        reader = self._reader
        if not (yield from reader.take(QUOTE)):
            return (yield from super()._string())
        self._put('"')
        while not (yield from reader.take(QUOTE)):
            if not (yield from reader.peek()):
                raise BrokenError
            self._put(escaped(reader.take_run(QUOTE[0])))
        return self._put('"')


class GemmaGrammar(ValueGrammar):
    def __init__(self, grammar: Grammar, schema: Json, quote: str) -> None:
        """`quote` is the grammar of the mark."""
        super().__init__(grammar, schema)
        self._quote = quote

    def _has_own_form(self, option: Option) -> bool:
        if option.kind != "object" or option.choices:
            has_quote = any(QUOTE in str(word) for word in option.choices or ())
            return super()._has_own_form(option) and not has_quote
        is_open = any(stated(option, "additionalProperties"))
        return (
            option.rules <= OBJECT_RULES
            and is_well_formed(option)
            and not (is_open and (option.properties or option.required))
            and all(self._reader.options(*option.schemas_of(key)) for key in option.required)
        )

    def _own_form(self, option: Option) -> str:
        return self._string(option) if option.kind == "string" else self._object(option)

    def _string(self, option: Option) -> str:
        if option.choices:
            text = " | ".join(sorted(literal(str(word)) for word in option.choices))
        else:
            text = f"{text_pattern(option)} & ~({ANY_TEXT} {literal(QUOTE)} {ANY_TEXT})"
        if self._quote == literal(QUOTE):  # it is no token, so the text must not swallow it
            return self._grammar.terminal(f"{self._quote} ({text}) {self._quote}")
        return f"{self._quote} {self._grammar.terminal(text)} {self._quote}"

    def _object(self, option: Option) -> str:
        """The template sorts keys, so the model has learnt to."""
        names = sorted(option.properties | option.required, key=str.lower)
        if not names and (value := self._value(stated(option, "additionalProperties"))):
            member = f"/{BARE_KEY}:/ {value}"
            return f'"{{" ({member} ({COMMA} {member})*)? "}}"'
        members = []
        for name in names:
            key = name if re.fullmatch(BARE_KEY, name) else literal(name)
            if value := self._value(option.schemas_of(name)):
                members.append((f"{literal(key + ':')} {value}", name in option.required))
        return f'"{{" {members_rule(self._grammar, members, COMMA)} "}}"'
