"""Tool calls written as <function=NAME><parameter=KEY>VALUE</parameter>...</function>."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from corelm.server.chat.parsers.base import Mark, OutputParser
from corelm.server.chat.parsers.loose_json import escaped
from corelm.server.chat.parsers.parameters import check_names, plain_parameters
from corelm.server.chat.parsers.reader import SPACE, Reading
from corelm.server.chat.parsers.xml_values import as_json, is_text, value_rule
from corelm.server.schema import Json
from corelm.server.text.grammar import Grammar, literal
from corelm.server.text.schema_options import Option, OptionReader, UnreadableSchemaError

FUNCTION, FUNCTION_END = "<function=", "</function>"
# Models sometimes put spaces in these.
PARAMETER = re.compile(r"<\s*parameter\s*=(.*)>")
PARAMETER_END = re.compile(r"<\s*/\s*parameter\s*>")
NAME = re.compile(r"(?!\s)[^<>\n]*(?<!\s)")


class XmlCalls(OutputParser):
    open, close = "<tool_call>", "</tool_call>"
    other_opens = (FUNCTION,)
    lists_arguments = True

    @classmethod
    def recognizes(cls, template: str) -> bool:
        return cls.open in template and FUNCTION in template

    @classmethod
    def call_rule(cls, grammar: Grammar, function: Json, mark: Mark) -> str:
        parameters = plain_parameters(function)
        check_names(function["name"], *(each.name for each in parameters), pattern=NAME)
        rules = [literal(f"{FUNCTION}{function['name']}>\n")]
        for name, options, schema, is_required in parameters:
            head, value = literal(f"<parameter={name}>\n"), value_rule(grammar, options, schema)
            rules.append(f'({head} {value} "\\n"){"" if is_required else "?"}')
        return " ".join([*rules, literal(FUNCTION_END)])

    def _calls(self, mark: str) -> Reading[None]:
        reader = self._reader
        if mark == self.open:
            yield from reader.take_all(SPACE)
            if not (yield from reader.take(FUNCTION)):
                return
        name = yield from reader.take_until("<>\n")
        if not (name.strip() and (yield from reader.take(">"))):
            return
        gap = yield from reader.take_all(SPACE)
        tag = yield from self._see_tag()
        is_in_sentence = mark == FUNCTION and self._is_mid_line and "\n" not in gap
        if is_in_sentence or not (PARAMETER.fullmatch(tag) or tag in (FUNCTION_END, self.close)):
            return
        self._begin_call(name)
        if not (is_finished := (yield from self._parameters(name))):
            self._write((yield from reader.take_to(self.close, *self._opens)))
        if self._end_call(is_finished):
            yield from self._close_calls()

    def _parameters(self, name: str) -> Reading[bool]:
        """False if they are cut off, or other text comes between them."""
        reader, comma = self._reader, ""
        schemas = {function["name"]: function.get("parameters") for function in self._functions}
        schema = OptionReader(schemas.get(name) or {})
        objects = [option for option in _options(schema, schema.root) if option.kind == "object"]
        self._write("{")
        while True:
            yield from reader.take_all(SPACE)
            tag = yield from self._see_tag()
            if parameter := PARAMETER.fullmatch(tag):
                reader.at += len(tag)
                key = parameter[1].strip()
                self._write(f"{comma}{literal(key)}: ")
                comma = ", "
                homes = [option for option in objects if key in option.properties] or objects
                stated = {"anyOf": [{"allOf": home.schemas_of(key)} for home in homes]}
                if not (yield from self._value(_options(schema, stated), objects)):
                    return False
            elif PARAMETER_END.fullmatch(tag):
                reader.at += len(tag)
            elif tag in (FUNCTION_END, self.close) or (yield from reader.sees_end()):
                yield from reader.take(FUNCTION_END)
                self._write("}")
                return True
            else:
                return False

    def _value(self, options: list[Option], objects: list[Option]) -> Reading[bool]:
        """One newline at each end belongs to the marks. Only a string can be streamed."""
        reader = self._reader
        yield from reader.take("\n")
        may_be_text = any(map(is_text, options))

        def is_next_key(key: str, starts_line: bool) -> bool:
            is_listed = any(key in option.properties for option in objects)
            return not may_be_text or (starts_line and is_listed)

        if all(map(is_text, options)):
            self._write('"')
            is_whole = yield from self._read_value(lambda s: self._write(escaped(s)), is_next_key)
            self._write('"' * is_whole)
            return is_whole
        parts: list[str] = []
        is_json = yield from reader.sees("[", "{", '"' * (not may_be_text))
        is_whole = yield from self._read_value(parts.append, is_next_key, bool(is_json))
        self._write(as_json("".join(parts), options) if is_whole else "".join(parts))
        return is_whole

    def _read_value(
        self,
        write: Callable[[str], None],
        is_next_key: Callable[[str, bool], bool],
        is_json: bool = False,
    ) -> Reading[bool]:
        """Stops before its end tag, or before what follows if the model forgot that."""
        reader = self._reader
        while (yield from reader.peek()):
            start = reader.at
            newline = yield from reader.take("\n")
            tag = yield from self._see_tag()
            parameter = PARAMETER.fullmatch(tag)
            if (
                PARAMETER_END.fullmatch(tag)
                or (parameter and is_next_key(parameter[1].strip(), bool(newline)))
                or (tag == FUNCTION_END and (yield from self._sees_last_tag()))
            ):
                return True
            if is_json and (yield from reader.take('"')):  # a string may hold any tag
                yield from reader.take_until('"\\\n')
                while (yield from reader.take("\\\\", '\\"', "\\")):
                    yield from reader.take_until('"\\\n')
                yield from reader.take('"')
            elif not newline:
                reader.take_run('\n<"')
            write(reader.text(start))
        return False

    def _see_tag(self) -> Reading[str]:
        """The tag that comes next, or ""."""
        reader, start, tag = self._reader, self._reader.at, ""
        if (yield from reader.take("<")):
            yield from reader.take_until("<>\n")
            tag = reader.text(start) if (yield from reader.take(">")) else ""
        reader.at = start
        return tag

    def _sees_last_tag(self) -> Reading[bool]:
        """Whether the call ends with the coming </function>."""
        reader, start = self._reader, self._reader.at
        reader.at += len(FUNCTION_END)
        yield from reader.take_all(SPACE)
        is_last = (yield from reader.sees(self.close)) or (yield from reader.sees_end())
        reader.at = start
        return bool(is_last)


def _options(schema: OptionReader, part: Any) -> list[Option]:
    """A schema that was not enforced may be anything, and then tells us nothing."""
    with suppress(UnreadableSchemaError):
        return schema.options(part) or schema.options()
    return schema.options()
