"""Tool calls that follow one mark as a JSON list, and Mistral's later form."""

import hashlib
import json
import re
import string

from corelm.server.chat.parsers.base import Mark
from corelm.server.chat.parsers.json_calls import HermesCalls, arguments_schema
from corelm.server.chat.parsers.reader import SPACE, Reading
from corelm.server.schema import Json
from corelm.server.text.grammar import Grammar, literal

ARGS, CALL_ID = "[ARGS]", "[CALL_ID]"


class ListCalls(HermesCalls):
    @classmethod
    def recognizes(cls, template: str) -> bool:
        return cls.open in template

    @classmethod
    def calls_rule(cls, calls: list[str], mark: Mark, one_call: bool) -> str:
        call = f"({' | '.join(calls)})"
        more = "" if one_call else f'(", " {call})*'
        return f'" "? "[" {call} {more} "]" {mark(cls.close) if cls.close else ""}'

    @classmethod
    def write(cls, calls: list[Json]) -> str:
        return f"{cls.open}{json.dumps(calls, ensure_ascii=False)}{cls.close}"


class GraniteCalls(ListCalls):
    """Granite 3. The fourth generation writes Hermes's form."""

    open, close = "<|tool_call|>", ""
    other_opens = ("<tool_call>",)


class PhiCalls(ListCalls):
    open, close = "<|tool_call|>", "<|/tool_call|>"
    other_opens = ("functools[",)
    tools_in_system = True

    @classmethod
    def recognizes(cls, template: str) -> bool:
        return "<|/tool|>" in template


class MistralCalls(ListCalls):
    open, close = "[TOOL_CALLS]", ""

    @classmethod
    def call_id(cls, given: str) -> str:
        """Nine letters or digits."""
        is_valid = re.fullmatch("[a-zA-Z0-9]{9}", given)
        return given if is_valid else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    @classmethod
    def marks(cls) -> tuple[str, ...]:
        return cls.open, CALL_ID, ARGS

    def _calls(self, mark: str) -> Reading[None]:
        """It reads both of Mistral's forms."""
        reader = self._reader
        yield from reader.take_all(SPACE)
        if (yield from reader.sees("[", "{")):
            yield from super()._calls(mark)
        elif (name := (yield from self._name())) and (
            yield from self._arguments(name, is_wrapped=False)
        ):
            yield from self._close_calls()

    def _name(self) -> Reading[str]:
        """Reads up to the arguments. Without their mark, only a tool's name is no prose."""
        reader = self._reader
        name = (yield from reader.take_until("[{\n")).rstrip()
        if (yield from reader.take(CALL_ID)):
            yield from reader.take_all(string.ascii_letters + string.digits + "_")
        is_known = any(function["name"] == name for function in self._functions)
        is_name = ((yield from reader.take(ARGS)) and " " not in name) or is_known
        return name if is_name and (yield from self._sees_object()) else ""


class MistralNamedCalls(MistralCalls):
    """[TOOL_CALLS]name[ARGS]{...}, for each call."""

    @classmethod
    def recognizes(cls, template: str) -> bool:
        return cls.open in template and ARGS in template

    @classmethod
    def call_rule(cls, grammar: Grammar, function: Json, mark: Mark) -> str:
        arguments = grammar.json_schema(arguments_schema(function))
        return f"{literal(function['name'])} {mark(ARGS)} {arguments}"

    @classmethod
    def calls_rule(cls, calls: list[str], mark: Mark, one_call: bool) -> str:
        call = f"({' | '.join(calls)})"
        return call if one_call else f"{call} ({mark(cls.open)} {call})*"
