"""Harmony, gpt-oss's format. A reply is a row of messages, each with a header that names its
channel and, for a call, its recipient:

    <|channel|>analysis<|message|>A thought.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>
"""

import json
import re
from typing import Any

from corelm.server.chat.parsers.base import Mark, Thinking
from corelm.server.chat.parsers.json_calls import HermesCalls, arguments_schema
from corelm.server.chat.parsers.loose_json import LooseJson
from corelm.server.chat.parsers.parameters import check_names
from corelm.server.chat.parsers.reader import SPACE, Reading
from corelm.server.chat.parsers.thought_marks import ThoughtMarks
from corelm.server.schema import Json
from corelm.server.text.grammar import Grammar, literal
from corelm.server.text.stop_strings import HEADER

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
CONSTRAIN, CALL, RETURN = "<|constrain|>", "<|call|>", "<|return|>"
TOKENS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
ASSISTANT, NAMESPACE = f"{START}assistant", "functions."
ANALYSIS, COMMENTARY, FINAL = (f"{CHANNEL}{name}" for name in ("analysis", "commentary", "final"))
HARMONY_THOUGHT = ThoughtMarks(ANALYSIS + MESSAGE, END, TOKENS, may_recur=True)
ENDS = (END, CALL, RETURN)
NEXT_HEADERS = (ASSISTANT, FINAL + MESSAGE)  # these end a message that the model has left open
RECIPIENT = re.compile(r"\bto=([^\s<]+)")


class HarmonyCalls(HermesCalls):
    """It reads every reply, with or without tools. With Thinking.OFF, it starts within a text."""

    open = close = ""
    turn_ends = (RETURN, CALL)

    @classmethod
    def recognizes(cls, template: str) -> bool:
        return CHANNEL in template and CALL in template

    @classmethod
    def call_rule(cls, grammar: Grammar, function: Json, mark: Mark) -> str:
        check_names(function["name"])
        recipient, channel = literal(f" to={NAMESPACE}{function['name']}"), mark(COMMENTARY)
        header = f"({channel} {recipient} | {recipient} {channel}) {json_type(mark)}"
        return f"{header} {mark(MESSAGE)} {grammar.json_schema(arguments_schema(function))}"

    @classmethod
    def calls_rule(cls, calls: list[str], mark: Mark, one_call: bool) -> str:
        """A call ends the turn."""
        return f"({' | '.join(calls)})"

    @classmethod
    def marks(cls) -> tuple[str, ...]:
        return ()  # HARMONY_THOUGHT has them all

    @classmethod
    def call_pattern(cls) -> str:
        return f"(?s:.*({'|'.join(map(re.escape, (START, CHANNEL, END)))}).*)"

    @classmethod
    def tool_for_template(cls, tool: Json) -> Json:
        """Its template fails on a description, or the default of a choice, that is no string."""
        function = tool["function"] | {"description": tool["function"].get("description") or ""}
        schema = function.get("parameters") or {}
        if isinstance(listed := schema.get("properties"), dict):
            listed = {name: _with_default_as_text(own) for name, own in listed.items()}
            function["parameters"] = schema | {"properties": listed}
        return tool | {"function": function}

    def _reply(self, thinking: Thinking) -> Reading[None]:
        reader = self._reader
        kinds_sent: set[str] = set()
        header = "" if thinking is Thinking.OFF else (yield from self._header())
        while True:
            self.is_reasoning = ANALYSIS in header and FINAL not in header
            kind = "reasoning" if self.is_reasoning else "content"
            if (name := self._function_in(header)) and (yield from self._sees_object()):
                self.is_reasoning, kind = False, "content"
                if (yield from self._arguments(name, is_wrapped=False)):
                    yield from reader.take_all(SPACE)
                    self._sent_to = reader.at
            elif name and ((yield from reader.sees(CALL)) or (yield from reader.sees_end())):
                self._begin_call(name)
                self._write("{}")
                self._end_call(is_finished=True)
            elif (yield from reader.peek()) and not (yield from reader.sees(*self._ends)):
                self._emit(kind, "\n\n" * (kind in kinds_sent))
                kinds_sent.add(kind)
            yield from self._body(kind)
            self.is_reasoning = False
            if not (yield from reader.peek()):
                return
            header = yield from self._header()

    def _header(self) -> Reading[str]:
        """Reads through the mark that ends it. Without that, what follows its words is text."""
        reader, start = self._reader, self._reader.at
        if not (yield from reader.sees(START, CHANNEL, CONSTRAIN, MESSAGE, " to=")):
            return ""
        header = yield from reader.take_to(MESSAGE, "\n", *ENDS)
        if not (yield from reader.take(MESSAGE)):
            header = words[0] if (words := HEADER.match(header)) else ""
            reader.at = start + len(header)
        self._sent_to = reader.at
        return header

    def _function_in(self, header: str) -> str:
        """The model also knows tools that we do not offer, such as python. Those stay text."""
        recipient = found[1] if (found := RECIPIENT.search(header)) else ""
        names = [function["name"] for function in self._functions]
        is_function = recipient in names or (names and recipient.startswith(NAMESPACE))
        name = recipient.removeprefix(NAMESPACE)
        if name not in names and name.removesuffix("json") in names:  # it has left out a space
            name = name.removesuffix("json")
        return name if is_function and self._may_call else ""

    def _body(self, kind: str) -> Reading[None]:
        """An end mark with text after it was only mentioned. So was one in an answer in JSON."""
        reader = self._reader
        if kind == "content" and (yield from reader.sees("{", "[")):
            yield from LooseJson(reader, lambda _: self._send(kind)).read()
        self._send(kind)
        while (yield from self._text_to(kind, self._ends)) in ENDS:
            yield from reader.take(*ENDS)
            if (yield from reader.sees(START, CHANNEL)) or not (yield from reader.peek()):
                break
            self._send(kind)
        self._sent_to = reader.at

    @property
    def _ends(self) -> tuple[str, ...]:
        return *ENDS, *NEXT_HEADERS


def json_type(mark: Mark) -> str:
    """The grammar of the words with which a header may announce JSON."""
    return f'(" "? {mark(CONSTRAIN)} "json" | " json")?'


def _with_default_as_text(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if is_choice and not isinstance(schema.get("default", ""), str):
        return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
    return schema
