"""Tool calls written as JSON objects."""

import json
import re

from corelm.configs.errors import RequestError
from corelm.server.chat.parsers.base import Mark, OutputParser
from corelm.server.chat.parsers.loose_json import LooseJson, mended
from corelm.server.chat.parsers.reader import SPACE, Reading
from corelm.server.schema import Json
from corelm.server.text.grammar import Grammar, literal

PYTHON_TAG = "<|python_tag|>"
ARGUMENTS_KEYS = ("arguments", "parameters")
LABELS = ("type", "id")  # keys of a call that say nothing of what to do
MEMBER = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*+")\s*:\s*')
DECODER = json.JSONDecoder(parse_int=str)  # it only finds where a value ends


class HermesCalls(OutputParser):
    open, close = "<tool_call>", "</tool_call>"
    arguments_key = "arguments"

    @classmethod
    def recognizes(cls, template: str) -> bool:
        return cls.open in template and "<function=" not in template

    @classmethod
    def call_rule(cls, grammar: Grammar, function: Json, mark: Mark) -> str:
        head = f'{{"name": {literal(function["name"])}, "{cls.arguments_key}": '
        return f'{literal(head)} {grammar.json_schema(arguments_schema(function))} "}}"'

    def _calls(self, mark: str) -> Reading[None]:
        """One call, several in a row, or a list."""
        reader, before = self._reader, self.calls_made
        is_list = mark.endswith("[") or (yield from self._take("["))
        end = reader.at
        while self._may_call and (yield from self._call(is_list)):
            yield from reader.take_all("},;" + SPACE)
            self._sent_to = end = reader.at
            if (yield from reader.peek()) != "{":
                break
        if self.calls_made > before and reader.at == end and (yield from reader.peek()) != "{":
            yield from reader.take("]" * is_list)
            yield from self._close_calls()

    def _call(self, is_in_list: bool) -> Reading[bool]:
        """Streams a call that begins as usual. Any other is read whole first."""
        reader = self._reader
        yield from reader.take_all(SPACE)
        start = reader.at
        if not is_in_list and self._is_name(name := (yield from self._head())):
            return (yield from self._arguments(name, is_wrapped=True))
        reader.at = start
        parts: list[str] = []
        value = LooseJson(reader, parts.append, (*self._ends, "]" * is_in_list))
        if not ((yield from reader.sees("{")) and (yield from value.read())):
            return False
        name, arguments = self._split("".join(parts))
        if not (self._is_name(name) and arguments):
            return False
        self._begin_call(name)
        self._write(arguments)
        return self._end_call(is_finished=True)

    def _head(self) -> Reading[str]:
        """Reads up to the arguments, and returns the name. "" if they do not follow it."""
        if not (yield from self._take("{")):
            return ""
        yield from self._take('"type"', ":", '"function"', ",")
        if not (yield from self._take('"name"', ":", '"')):
            return ""
        name = yield from self._reader.take_until('"\\\n')
        for key in ARGUMENTS_KEYS:
            if (yield from self._take('"', ",", f'"{key}"', ":")):
                return name if (yield from self._sees_object()) else ""
        return ""

    def _sees_object(self) -> Reading[bool]:
        """A sentence may have braces too, as in {...}."""
        reader = self._reader
        yield from reader.take_all(SPACE)
        start = reader.at
        for first in "\"'}":
            if (yield from self._take("{", first)):
                reader.at = start
                return True
        return False

    def _arguments(self, name: str, is_wrapped: bool) -> Reading[bool]:
        """`is_wrapped` says that they are the last member of the call's own object."""
        reader = self._reader
        self._begin_call(name)
        is_finished = yield from LooseJson(reader, self._write, self._ends).read()
        if is_finished and is_wrapped:
            is_finished = yield from self._wrapper_ends()
        if not is_finished:
            rest = (yield from reader.take_to(*self._ends)).rstrip(SPACE)
            self._write(rest.removesuffix("}" * is_wrapped))
        return self._end_call(is_finished)

    def _wrapper_ends(self) -> Reading[bool]:
        """If it does not, a stray brace or quote has ended the arguments too soon."""
        reader = self._reader
        for label in LABELS:
            if (yield from self._take(",", f'"{label}"', ":", '"')):
                yield from reader.take_until('"\n')
                yield from reader.take('"')
        start = reader.at
        yield from reader.take_all("," + SPACE)
        if (yield from reader.sees("}", *self._ends)) or not (yield from reader.peek()):
            return True
        reader.at = start
        return False

    def _split(self, text: str) -> tuple[str, str | None]:
        """A call's name and arguments. None for these if the object says more, or less."""
        members = _members(text)
        if members.keys() - LABELS == {"function"}:
            members = _members(members["function"])
        name = members.pop("name", "")
        others = {key: value for key, value in members.items() if key not in LABELS}
        if not name.startswith('"') or len(others) > 1 or others.keys() - ARGUMENTS_KEYS:
            return "", None
        arguments = next(iter(others.values()), "{}" if self.open else "")
        if arguments.startswith('"'):
            arguments = mended(json.loads(arguments)) or ""
        return json.loads(name), arguments if arguments.startswith("{") else None

    def _is_name(self, name: str) -> bool:
        return bool(name)

    @property
    def _ends(self) -> tuple[str, ...]:
        return self.close, *self._opens

    def _take(self, *tokens: str) -> Reading[bool]:
        """All of `tokens`, with any space before each, or nothing."""
        reader, start = self._reader, self._reader.at
        for token in tokens:
            yield from reader.take_all(SPACE)
            if not (yield from reader.take(token)):
                reader.at = start
                return False
        return True


class LlamaCalls(HermesCalls):
    """Llama 3 has no marks: calls are the whole reply, with semicolons between them."""

    open = close = ""
    arguments_key = "parameters"

    @classmethod
    def recognizes(cls, template: str) -> bool:
        return '"parameters": ' in template and HermesCalls.open not in template

    @classmethod
    def calls_rule(cls, calls: list[str], mark: Mark, one_call: bool) -> str:
        return f"({' | '.join(calls)})"

    @classmethod
    def call_pattern(cls) -> str:
        keys = "|".join(["name", "function", *ARGUMENTS_KEYS, *LABELS])
        return rf"""(?s:\s*({re.escape(PYTHON_TAG)})?\s*\{{\s*["']({keys})["'].*)"""

    def _content_start(self) -> Reading[None]:
        yield from self._take(PYTHON_TAG)
        start = self._reader.at
        if (yield from self._take("{")):
            self._reader.at = start
            yield from self._calls("")
        self._send("content")

    def _is_name(self, name: str) -> bool:
        """With no mark, only the name tells a call from an answer in JSON."""
        names = [function["name"] for function in self._functions]
        return name in names if names else bool(name)


def _members(text: str) -> dict[str, str]:
    """The values of a valid JSON object, each as it was written. None at all if a key repeats."""
    members, at = {}, 0
    while member := MEMBER.match(text, at):
        key, at = json.loads(member[1]), DECODER.raw_decode(text, member.end())[1]
        if key in members:
            return {}
        members[key] = text[member.end() : at]
    return members


def arguments_schema(function: Json) -> Json:
    """A function has no use for other arguments, so a plain list of properties is closed."""
    schema: Json = function.get("parameters") or {"properties": {}}
    types = schema.get("type", "object")
    if "object" not in (types if isinstance(types, list) else [types]):
        raise RequestError("a function's parameters need the type object", "tools")
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(str(name) in listed for name in required)
        and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
    )
    return ({"additionalProperties": False} if is_plain else {}) | schema | {"type": "object"}
