"""Tool calls written as JSON objects."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from corelm.server.chat.parsers.base import OutputParser
from corelm.server.schema import Json
from corelm.server.text.grammar import Grammar, literal

# The start of a call, as far as the brace that opens its arguments.
CALL_HEAD = re.compile(
    r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*("[^"\\\x00-\x1f]+")\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)
SEPARATORS = ";, \t\r\n"
PYTHON_TAG = "<|python_tag|>"


class HermesCalls(OutputParser):
    open, close = "<tool_call>", "</tool_call>"
    arguments_key = "arguments"
    _depth, _in_string, _escaped = 0, False, False

    @classmethod
    def recognizes(cls, template: str) -> bool:
        return cls.open in template and "<function=" not in template

    @classmethod
    def call_rule(cls, grammar: Grammar, function: Json) -> str:
        head = f'{{"name": {literal(function["name"])}, "{cls.arguments_key}": '
        return f'{literal(head)} {grammar.json_schema(arguments_schema(function))} "}}"'

    def _call_head(self) -> None:
        if self._held[-1] == "{" and (head := CALL_HEAD.fullmatch(self._held)):
            self._begin_call(json.loads(head[1]))
            self._held = "{"
            self._move_to(self._arguments)
        elif self.close and self._held.endswith(self.close):
            self._whole_call()
            self._state = self._after_mark(self._content)

    def _arguments(self) -> None:
        if self._held == "<" and not self._in_string:  # a mark, after too few closing braces
            self._depth, self.is_in_call = 0, False
            self._move_to(self._call_tail)
            return
        character, self._held = self._held, ""
        self._emit("arguments", character)
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        else:
            self._in_string = character == '"'
            self._depth += (character == "{") - (character == "}")
        if self._depth == 0:
            self._state, self.is_in_call = self._call_tail, False

    def _whole_call(self) -> None:
        """Parses calls in a list, or with keys in another order. Anything else becomes content."""
        try:
            calls = [*map(self._read_call, _json_values(self._call_text()))]
        except (ValueError, AttributeError, KeyError, RecursionError):
            calls = []
        if not calls:
            return super()._whole_call()
        for name, arguments in calls:
            self._begin_call(name)
            self._emit("arguments", json.dumps(arguments, ensure_ascii=False))
        self._held, self.is_in_call = "", False
        return None

    def _call_text(self) -> str:
        return self._held.removesuffix(self.close)

    def _read_call(self, value: Any) -> tuple[str, Json]:
        call = value["function"] if isinstance(value.get("function"), dict) else value
        arguments = call.get("arguments", call.get("parameters", {} if self.open else None))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not (call["name"] and isinstance(call["name"], str) and isinstance(arguments, dict)):
            raise ValueError("not a call")
        return call["name"], arguments


class LlamaCalls(HermesCalls):
    """Llama 3 has no marks: calls are the whole reply, with semicolons between them."""

    open = close = ""
    arguments_key = "parameters"

    @classmethod
    def recognizes(cls, template: str) -> bool:
        return '"parameters": ' in template and HermesCalls.open not in template

    @classmethod
    def calls_rule(cls, calls: list[str], mark: Callable[[str], str], one_call: bool) -> str:
        return f"({' | '.join(calls)})"

    @classmethod
    def call_pattern(cls) -> str:
        return r'(?s:\s*\{\s*"(name|type|parameters|arguments)".*)'

    def _content_start(self) -> None:
        text = self._held.lstrip()
        if text == PYTHON_TAG:
            self._held = ""
        elif not PYTHON_TAG.startswith(text):
            self._move_to(self._call_head if text == "{" else self._content)

    def _call_tail(self) -> None:
        self._held = self._held.lstrip("}" + SEPARATORS)
        if self._held:
            self._move_to(self._call_head if self._held == "{" else self._content)


def _json_values(text: str) -> Iterator[Any]:
    """Those of a list, or several in a row."""
    while text := text.strip(SEPARATORS):
        value, end = json.JSONDecoder().raw_decode(text)
        yield from value if isinstance(value, list) else [value]
        text = text[end:]


def arguments_schema(function: Json) -> Json:
    """A function has no use for other arguments, so a plain list of properties is closed."""
    schema: Json = function.get("parameters") or {"properties": {}}
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(str(name) in listed for name in required)
        and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
    )
    return {"type": "object"} | ({"additionalProperties": False} if is_plain else {}) | schema
