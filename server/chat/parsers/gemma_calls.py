"""Gemma 4's tool calls: <|tool_call>call:name{key:<|"|>value<|"|>,other:1}<tool_call|>."""

from corelm.server.chat.parsers.base import Mark, OutputParser
from corelm.server.chat.parsers.gemma_values import QUOTE, GemmaGrammar, GemmaValue, written
from corelm.server.chat.parsers.json_calls import arguments_schema
from corelm.server.chat.parsers.parameters import NOT_IN_NAMES, check_names
from corelm.server.chat.parsers.reader import SPACE, Reading
from corelm.server.schema import Json
from corelm.server.text.grammar import Grammar, literal

CALL = "call:"


class GemmaCalls(OutputParser):
    open, close = "<|tool_call>", "<tool_call|>"
    turn_ends = ("<turn|>", "<|tool_response>")  # with the latter, it waits for its results
    lists_arguments = True

    @classmethod
    def recognizes(cls, template: str) -> bool:
        return cls.open in template and QUOTE in template

    @classmethod
    def call_rule(cls, grammar: Grammar, function: Json, mark: Mark) -> str:
        check_names(function["name"])
        arguments = GemmaGrammar(grammar, arguments_schema(function), mark(QUOTE)).start()
        return f"{literal(CALL + function['name'])} {arguments}"

    @classmethod
    def calls_rule(cls, calls: list[str], mark: Mark, one_call: bool) -> str:
        call = f"({' | '.join(calls)}) {mark(cls.close)}"
        return call if one_call else f"{call} ({mark(cls.open)} {call})*"

    @classmethod
    def marks(cls) -> tuple[str, ...]:
        return cls.open, cls.close, QUOTE

    @classmethod
    def write(cls, calls: list[Json]) -> str:
        texts = (f"{CALL}{call['name']}{written(call['arguments'])}" for call in calls)
        return "".join(f"{cls.open}{text}{cls.close}" for text in texts)

    def _calls(self, mark: str) -> Reading[None]:
        reader, ends = self._reader, (self.close, self.open)
        yield from reader.take_all(SPACE)
        if not (yield from reader.take(CALL)):
            return
        name = yield from reader.take_until(NOT_IN_NAMES)
        yield from reader.take_all(" ")
        if not (name and (yield from reader.sees("{"))):
            return
        self._begin_call(name)
        is_finished = yield from GemmaValue(reader, self._write, ends).read()
        start = reader.at
        yield from reader.take_all("}" + SPACE)
        if (yield from reader.sees(",", QUOTE)):  # a stray brace has ended the arguments too soon
            is_finished = False
        if not is_finished:
            reader.at = start
            self._write((yield from reader.take_to(*ends)))
        if self._end_call(is_finished):
            yield from self._close_calls()
