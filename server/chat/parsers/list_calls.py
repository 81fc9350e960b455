"""Tool calls that follow one mark as a JSON list, and Mistral's later form. They arrive whole."""

import hashlib
import json
import re
from collections.abc import Callable

from corelm.server.chat.parsers.json_calls import HermesCalls, arguments_schema
from corelm.server.schema import Json
from corelm.server.text.grammar import Grammar, literal

ARGS, CALL_ID = "[ARGS]", "[CALL_ID]"
NAMED_HEAD = re.compile(r"\s*([^\s\[\]{}]+)\s*(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*\{")


class ListCalls(HermesCalls):
    @classmethod
    def recognizes(cls, template: str) -> bool:
        return cls.open in template

    @classmethod
    def calls_rule(cls, calls: list[str], mark: Callable[[str], str], one_call: bool) -> str:
        call = f"({' | '.join(calls)})"
        more = "" if one_call else f'(", " {call})*'
        return f'" "? "[" {call} {more} "]" {mark(cls.close) if cls.close else ""}'

    @classmethod
    def write(cls, calls: list[Json]) -> str:
        return f"{cls.open}{json.dumps(calls, ensure_ascii=False)}{cls.close}"

    def _call_head(self) -> None:
        if self._held[-1] == "]" and self._is_whole_list():
            self._whole_call()
            self._state = self._call_tail
        else:
            super()._call_head()

    def _is_whole_list(self) -> bool:
        try:
            return self._held[:-1].rstrip().endswith("}") and bool(json.loads(self._call_text()))
        except (ValueError, RecursionError):
            return False

    def _call_text(self) -> str:
        return super()._call_text().removeprefix("<tool_call>").removeprefix("functools")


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

    def _call_head(self) -> None:
        """It reads both of Mistral's forms."""
        if self._held[-1] == "{" and (head := NAMED_HEAD.fullmatch(self._held)):
            self._begin_call(head[1])
            self._held = "{"
            self._move_to(self._arguments)
        else:
            super()._call_head()


class MistralNamedCalls(MistralCalls):
    """[TOOL_CALLS]name[ARGS]{...}, for each call."""

    @classmethod
    def recognizes(cls, template: str) -> bool:
        return cls.open in template and ARGS in template

    @classmethod
    def call_rule(cls, grammar: Grammar, function: Json) -> str:
        return (
            f"{literal(function['name'])} {ARGS} {grammar.json_schema(arguments_schema(function))}"
        )

    @classmethod
    def calls_rule(cls, calls: list[str], mark: Callable[[str], str], one_call: bool) -> str:
        call = f"({' | '.join(mark(ARGS).join(rule.rsplit(ARGS, 1)) for rule in calls)})"
        return call if one_call else f"{call} ({mark(cls.open)} {call})*"
