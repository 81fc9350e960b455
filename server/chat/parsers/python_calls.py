"""Tool calls written as in Python: name(key="value", other=1)."""

import json

from corelm.server.chat.parsers.base import Mark, OutputParser
from corelm.server.chat.parsers.loose_json import LooseJson
from corelm.server.chat.parsers.parameters import (
    NOT_IN_NAMES,
    Parameter,
    check_names,
    members_rule,
    plain_parameters,
)
from corelm.server.chat.parsers.reader import SPACE, Reading
from corelm.server.chat.parsers.value_grammar import ValueGrammar
from corelm.server.chat.parsers.xml_values import bare_words, text_pattern
from corelm.server.schema import Json
from corelm.server.text.grammar import Grammar, literal
from corelm.server.text.schema_options import Option


class PythonValue(LooseJson):
    quotes = tuple(raw + quote for raw in ("", "r") for quote in ('"""', "'''", '"', "'"))
    is_python = True


class PythonCalls(OutputParser):
    """All calls stand between one pair of marks. A value is JSON, or a literal of Python."""

    lists_arguments = True
    before, between, after = "", "\n", ""  # the calls

    @classmethod
    def call_rule(cls, grammar: Grammar, function: Json, mark: Mark) -> str:
        parameters = plain_parameters(function)
        check_names(function["name"], *(parameter.name for parameter in parameters))
        members = [(_argument_rule(grammar, each), each.is_required) for each in parameters]
        arguments = members_rule(grammar, members, literal(", "))
        return f'{literal(function["name"] + "(")} {arguments} ")"'

    @classmethod
    def calls_rule(cls, calls: list[str], mark: Mark, one_call: bool) -> str:
        call = f"({' | '.join(calls)})"
        more = "" if one_call else f"({literal(cls.between)} {call})*"
        return f"{literal(cls.before)} {call} {more} {literal(cls.after)} {mark(cls.close)}"

    @classmethod
    def write(cls, calls: list[Json]) -> str:
        return (
            f"{cls.open}{cls.before}{cls.between.join(map(_written, calls))}{cls.after}{cls.close}"
        )

    def _calls(self, mark: str) -> Reading[None]:
        reader, before = self._reader, self.calls_made
        yield from reader.take_all(SPACE)
        yield from reader.take("[")
        while self._may_call and (yield from self._call()):
            yield from reader.take_all("," + SPACE)
            self._sent_to = reader.at
            if (yield from reader.take("]")) or (yield from reader.sees(self.close)):
                yield from self._close_calls()
                return
        if self.calls_made > before and reader.at == self._sent_to:
            yield from self._close_calls()

    def _call(self) -> Reading[bool]:
        reader = self._reader
        yield from reader.take_all(SPACE)
        name = yield from reader.take_until(NOT_IN_NAMES)
        if not (name and (yield from reader.take("("))):
            return False
        key = yield from self._key()
        if not (key or (yield from reader.sees(")"))):
            return False
        self._begin_call(name)
        if not (is_finished := (yield from self._arguments(key))):
            self._write((yield from reader.take_to(self.close, self.open)))
        return self._end_call(is_finished)

    def _key(self) -> Reading[str]:
        """Reads up to a value. If no key comes, it reads only space."""
        reader = self._reader
        yield from reader.take_all(SPACE)
        start = reader.at
        key = yield from reader.take_until(NOT_IN_NAMES)
        yield from reader.take_all(SPACE)
        if key and (yield from reader.take("=")):
            yield from reader.take_all(SPACE)
            return key
        reader.at = start
        return ""

    def _arguments(self, key: str) -> Reading[bool]:
        """From the first value on. False if they are cut off or broken."""
        reader, comma = self._reader, ""
        self._write("{")
        while key:
            self._write(f"{comma}{literal(key)}: ")
            if not (yield from PythonValue(reader, self._write, (self.close,)).read()):
                return False
            yield from reader.take_all(SPACE)
            comma, key = ", ", (yield from self._key()) if (yield from reader.take(",")) else ""
        is_finished = bool(
            (yield from reader.take(")"))
            or (yield from reader.sees(self.close, f"]{self.close}"))
            or (yield from reader.sees_end())
        )
        self._write("}" * is_finished)
        return is_finished


class LfmCalls(PythonCalls):
    """LFM2 and LFM2.5. LFM3 writes XML."""

    open, close = "<|tool_call_start|>", "<|tool_call_end|>"
    before, between, after = "[", ", ", "]"

    @classmethod
    def recognizes(cls, template: str) -> bool:
        """Most of their templates print no calls, and some no mark around the tools either."""
        return any(
            sign in template for sign in (cls.open, "<|tool_list_start|>", "List of tools: [")
        )


class OlmoCalls(PythonCalls):
    open, close = "<function_calls>", "</function_calls>"
    tools_in_system = True  # in the template of OLMo 3 Think

    @classmethod
    def recognizes(cls, template: str) -> bool:
        return cls.open in template and "<functions>" in template

    @classmethod
    def system_with_tools(cls, system: Json, tools: list[Json]) -> Json:
        advice = f"To call a function, write {cls.open}name(key=value){cls.close}."
        content = f"{system['content']} {advice}"
        return system | {"content": content, "functions": json.dumps(tools, ensure_ascii=False)}


class PythonGrammar(ValueGrammar):
    """LFM2.5 writes single quotes and Python's words, even in a list. The others write JSON."""

    def _has_own_form(self, option: Option) -> bool:
        is_word = option.kind in ("null", "boolean") and not option.rules
        return is_word or super()._has_own_form(option)

    def _own_form(self, option: Option) -> str:
        if option.kind != "string":
            return " | ".join(map(literal, bare_words(option)))
        if option.choices:
            words = sorted(map(str, option.choices))
            quoted = [f"'{word}'" for word in words if not {*word} & {*"'\\"}]
            texts = [*map(literal, [*map(literal, words), *quoted])]
        else:
            texts = [self._in_quotes(option, quote) for quote in "\"'"]
        return self._grammar.terminal(" | ".join(texts))

    def _in_quotes(self, option: Option, quote: str) -> str:
        text = text_pattern(option, rf"([^{quote}\\\x00-\x1f]|\\[{quote}\\bfnrt])")
        return f"{literal(quote)} {text} {literal(quote)}"


def _argument_rule(grammar: Grammar, parameter: Parameter) -> str:
    return f"{literal(parameter.name + '=')} {PythonGrammar(grammar, parameter.schema).start()}"


def _written(call: Json) -> str:
    values = call["arguments"].items()
    listed = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values)
    return f"{call['name']}({', '.join(listed)})"
