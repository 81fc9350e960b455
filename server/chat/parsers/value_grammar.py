"""The grammar of a schema's values, for a model that writes them in another form than JSON."""

from collections.abc import Sequence
from typing import Any

from corelm.configs.errors import RequestError
from corelm.server.chat.parsers.parameters import reading_schema, standing_alone
from corelm.server.chat.parsers.xml_values import is_text
from corelm.server.schema import Json
from corelm.server.text.grammar import Grammar
from corelm.server.text.json_schema import enforceable
from corelm.server.text.schema_options import BOUNDS, Option, OptionReader

COMMA = "/, ?/"


class ValueGrammar:
    """A value is in the model's form where its schema can be enforced in that, and else in JSON.

    This class spells arrays. A subclass spells plain strings, and may add other kinds.
    """

    def __init__(self, grammar: Grammar, schema: Json) -> None:
        self._grammar, self._schema = grammar, schema
        root, self._is_proven, _ = enforceable(schema, "tools")
        self._reader = OptionReader(root)
        self._rules: dict[tuple[int, ...], str] = {}  # by their schemas, which may recur

    @reading_schema()
    def start(self) -> str:
        if not self._is_proven:
            return self._grammar.json_schema(self._schema)
        if rule := self._value([self._reader.root]):
            return rule
        raise RequestError("no arguments fit a function's schema: mend it", "tools")

    def _value(self, schemas: Sequence[Any]) -> str:
        """Empty if no value fits."""
        schemas = [schema for schema in schemas if schema is not True]
        if (key := tuple(dict.fromkeys(map(id, schemas)))) in self._rules:
            return self._rules[key]
        if not (options := self._reader.options(*schemas)):
            return ""
        self._rules[key] = name = self._grammar.reserve_rule()
        in_json = {option.kind for option in options if not self._has_own_form(option)}
        rules = [
            self._array(option) if option.kind == "array" else self._own_form(option)
            for option in options
            if option.kind not in in_json
        ]
        if in_json:
            schema = standing_alone(schemas or [True], self._reader.root)
            rules.append(self._grammar.json_schema(schema | {"type": sorted(in_json)}))
        return self._grammar.rule(" | ".join(rules), name)

    def _has_own_form(self, option: Option) -> bool:
        if option.choices:
            return option.kind == "string" and not option.rules
        if option.kind != "array":
            return is_text(option)
        limits = [limit for key in BOUNDS["array"] for limit in stated(option, key)]
        return (
            option.rules <= {"items", *BOUNDS["array"]}
            and all(type(limit) is int and limit >= 0 for limit in limits)
            and option.bounds[0] <= option.bounds[1]
            and all(isinstance(schema, dict | bool) for schema in stated(option, "items"))
            and bool(self._reader.options(*stated(option, "items")))
        )

    def _own_form(self, option: Option) -> str:
        raise NotImplementedError

    def _array(self, option: Option) -> str:
        (least, _), (most, _) = option.bounds
        if most == 0:
            return '"[" "]"'
        item = self._value(stated(option, "items"))
        count = f"{max(least - 1, 0)},{most - 1 if isinstance(most, int) else ''}"
        more = "" if most == 1 else f"({COMMA} {item}){{{count}}}"
        return f'"[" ({item} {more}){"" if least > 0 else "?"} "]"'


def stated(option: Option, keyword: str) -> list[Any]:
    return [part[keyword] for part in option.parts if keyword in part]
