"""Splits a model's output into reasoning, content and tool calls, as it arrives.

Whatever turns out not to be a call stays text, so nothing that the model wrote is lost.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from corelm.server.chat.parsers.loose_json import LooseJson, is_loadable
from corelm.server.chat.parsers.reader import SPACE, Reader, Reading
from corelm.server.chat.parsers.thought_marks import THINK_TAGS, ThoughtMarks
from corelm.server.schema import Json
from corelm.server.text.grammar import Grammar

Mark = Callable[[str], str]  # gives the grammar of a mark
FENCE = re.compile(r"(?m)^ *```+[^`\n]*$")
SPACED_TICKS = re.compile(r"\s`+\Z")  # these open a span, even after a stray backtick
BARE_FENCE = re.compile(r"\s*```\w*\s*")  # with which some models wrap a call that they mean


class Thinking(Enum):
    """Whether the reply starts in reasoning."""

    OFF = "off"
    MAY_START = "may start"
    STARTED = "started"


@dataclass
class Piece:
    """Its kind is reasoning, content, call (the text is its name) or arguments (of the last call).

    A call's arguments add up to a JSON object, unless a piece of the kind `unfinished` ends them.
    """

    kind: str
    text: str


class Output(Protocol):
    """What we need of the engine's events."""

    text: str
    finish_reason: str | None
    stop_reason: str | int | None


class OutputParser:
    """Newlines next to a mark belong to the mark. Each form of tool calls is a subclass."""

    open = close = ""  # the marks before and after a call
    other_opens: tuple[str, ...] = ()  # text that also starts a call, and is a part of it
    lists_arguments = False  # True if its template loops over the arguments, and so needs an object
    tools_in_system = False  # True if its template takes the tools from the system message
    turn_ends: tuple[str, ...] = ()  # its stop tokens, if its template does not show them

    def __init__(
        self,
        thinking: Thinking,
        functions: Sequence[Json] = (),
        one_call: bool = False,
        thought: ThoughtMarks = THINK_TAGS,
    ):
        self.streams_calls = True  # if False, a call comes whole and loadable, or else as text
        self.is_reasoning = False
        self.calls_made = self.calls_finished = 0
        self._functions = functions
        self._one_call = one_call
        self._thought = thought
        self._opens = (self.open, *self.other_opens) if self.open else ()
        self._reader = Reader()
        self._pieces: list[tuple[str, list[str]]] = []
        self._sent_to = 0  # all before this place has been sent, or was a mark
        self._text_end = self._mark_end = 0  # of the last text that is not blank, and the last mark
        self._is_mid_line = False  # whether the last opening mark came after other text
        self._held_call: list[str] | None = None  # a name, then the parts of its arguments
        self._steps = self._reply(thinking)

    @classmethod
    def recognizes(cls, template: str) -> bool:
        """Whether a chat template writes tool calls in this form."""
        raise NotImplementedError

    @classmethod
    def call_rule(cls, grammar: Grammar, function: Json, mark: Mark) -> str:
        """The grammar of a valid call, between its marks."""
        raise NotImplementedError

    @classmethod
    def calls_rule(cls, calls: list[str], mark: Mark, one_call: bool) -> str:
        """The grammar of all that follows the first opening mark."""
        call = f'"\\n" ({" | ".join(calls)}) "\\n" {mark(cls.close)}'
        return call if one_call else f"{call} (/\\n\\n?/ {mark(cls.open)} {call})*"

    @classmethod
    def marks(cls) -> tuple[str, ...]:
        """All that it must see, even where they are special tokens."""
        return cls.open, cls.close

    @classmethod
    def call_id(cls, given: str) -> str:
        """A client's id of a call, as the template wants it."""
        return given

    @classmethod
    def tool_for_template(cls, tool: Json) -> Json:
        return tool

    @classmethod
    def system_with_tools(cls, system: Json, tools: list[Json]) -> Json:
        """The system message, where `tools_in_system` holds."""
        functions = [tool["function"] for tool in tools]
        return system | {"tools": json.dumps(functions, ensure_ascii=False)}

    @classmethod
    def write(cls, calls: list[Json]) -> str:
        """Past calls, for a template that has tools, but would drop these."""
        texts = (json.dumps(call, ensure_ascii=False) for call in calls)
        return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in texts)

    @classmethod
    def call_pattern(cls) -> str:
        """A regular expression for any text in which a call may start."""
        return f"(?s:.*({'|'.join(map(re.escape, (cls.open, *cls.other_opens)))}).*)"

    @property
    def has_whole_calls(self) -> bool:
        """Whether there are calls, and all can be run."""
        return self.calls_finished == self.calls_made > 0

    @property
    def is_cut(self) -> bool:
        return self._reader.is_cut

    def read(self, output: Output) -> list[Piece]:
        """The model ends its own turn only with a `stop` that the request did not cause."""
        is_last = output.finish_reason is not None
        is_own_end = output.finish_reason == "stop" and output.stop_reason is None
        return self.feed(output.text, is_last, is_cut=is_last and not is_own_end)

    def feed(self, text: str, is_last: bool = False, is_cut: bool = False) -> list[Piece]:
        self._reader.characters += text
        self._reader.has_ended, self._reader.is_cut = is_last, is_cut
        next(self._steps, None)
        pieces, self._pieces = self._pieces, []
        return [Piece(kind, "".join(parts)) for kind, parts in pieces]

    def _reply(self, thinking: Thinking) -> Reading[None]:
        reader = self._reader
        if thinking is Thinking.MAY_START:
            yield from reader.take_all(SPACE)
            if not (yield from reader.take(self._thought.open)):
                reader.at, thinking = 0, Thinking.OFF
        if thinking is not Thinking.OFF:
            yield from self._reasoning()
        yield from self._content()

    def _content(self) -> Reading[None]:
        """A mark after a backtick that opens a span, or in a block of code, is only shown."""
        reader = self._reader
        start = last_mark = reader.at
        fences = ticks = 0
        yield from self._content_start()
        while mark := (yield from self._text_to("content", self._marks_in_content)):
            gap = reader.text(max(self._text_end, self._mark_end))
            self._is_mid_line = self._text_end > self._mark_end and "\n" not in gap
            passed = reader.text(last_mark)
            if not (last_mark == start and BARE_FENCE.fullmatch(passed)):
                fences += len(FENCE.findall(passed))
            _, newline, line = reader.text(max(last_mark, self._mark_end)).rpartition("\n")
            ticks = (0 if newline else ticks) + len(re.findall("`+", line))
            may_open = line.endswith("`") if ticks % 2 else SPACED_TICKS.search(line)
            opens_span = may_open and not FENCE.fullmatch(line)
            is_quoted = opens_span or (fences % 2 and not self.calls_made)
            last_mark = reader.at
            reader.at += len(mark)
            if not is_quoted:
                yield from self._calls(mark) if mark in self._opens else self._late_thought(mark)
            self._send("content")

    @property
    def _marks_in_content(self) -> tuple[str, ...]:
        thought = self._thought
        return self._opens * self._may_call + (thought.open, thought.close) * thought.may_recur

    def _late_thought(self, mark: str) -> Reading[None]:
        """A closing mark on its own is dropped."""
        yield from self._reasoning() if mark == self._thought.open else self._end_mark()

    def _reasoning(self) -> Reading[None]:
        reader, close = self._reader, self._thought.close
        yield from self._end_mark()
        self.is_reasoning = True
        if (yield from self._text_to("reasoning", (close, *self._opens))) in self._opens:
            thought = yield from reader.take_to(close)
            if (yield from reader.sees(close)):
                reader.at -= len(thought) - len(thought.rstrip("\n"))
            elif not reader.is_cut:
                reader.at = self._start_of_last_calls()
            self._send("reasoning")
            yield from reader.take_all("\n")
        if (yield from reader.take(close)):
            self.is_reasoning = False
            yield from self._end_mark()

    def _start_of_last_calls(self) -> int:
        """A model may act without closing its thought. Only calls at the very end count."""
        trial = type(self)(Thinking.OFF, self._functions)
        trial.streams_calls = False
        trial.feed(self._reader.text(0), is_last=True)
        is_text = not self._reader.text(trial._text_end).strip()
        return self._reader.at if is_text else max(trial._text_end, self._sent_to)

    def _content_start(self) -> Reading[None]:
        """An answer in JSON may have marks in its strings."""
        reader = self._reader
        marks = self._marks_in_content
        if marks and (yield from reader.sees(*marks, "{", "[")) in ("{", "["):
            yield from LooseJson(reader, lambda _: self._send("content")).read()

    def _text_to(self, kind: str, marks: Sequence[str]) -> Reading[str]:
        """Sends all before the next mark but its newlines. Returns the mark, or "" at the end."""
        reader, stops = self._reader, "\n" + "".join(mark[0] for mark in marks)
        while (yield from reader.peek()):
            if marks:
                yield from reader.take_all("\n")
            if mark := (yield from reader.sees(*marks)):
                return mark
            reader.take_run(stops)
            self._send(kind)
        return ""

    def _calls(self, mark: str) -> Reading[None]:
        """Reads on from an opening mark. What it reads that is in no call becomes content."""
        raise NotImplementedError

    @property
    def _may_call(self) -> bool:
        return not (self._one_call and self.calls_made)

    def _begin_call(self, name: str) -> None:
        """Within a line it may be a sentence about a call, so there it must finish to count."""
        self._held_call = None if self.streams_calls and not self._is_mid_line else [name]
        if self._held_call is None:
            self._emit("call", name)

    def _write(self, arguments: str) -> None:
        if self._held_call is None:
            self._emit("arguments", arguments)
        else:
            self._held_call.append(arguments)

    def _end_call(self, is_finished: bool) -> bool:
        """False if it stays text."""
        if self._held_call is not None:
            name, arguments = self._held_call[0], "".join(self._held_call[1:])
            if not (is_finished and (self.streams_calls or is_loadable(arguments))):
                return False
            self._emit("call", name)
            self._emit("arguments", arguments)
        elif not is_finished:
            self._pieces.append(("unfinished", []))
        self.calls_made += 1
        self.calls_finished += is_finished
        self._sent_to = self._reader.at
        return True

    def _close_calls(self) -> Reading[None]:
        """Drops the closing mark, or as much of it as there is."""
        reader = self._reader
        yield from reader.take_all(SPACE)
        if not (yield from reader.take(self.close)):
            rest = reader.text(reader.at, reader.at + len(self.close))
            reader.at += len(rest) * (reader.has_ended and self.close.startswith(rest))
        yield from self._end_mark()

    def _end_mark(self) -> Reading[None]:
        yield from self._reader.take_all("\n")
        self._sent_to = self._mark_end = self._reader.at

    def _send(self, kind: str) -> None:
        """What has been read since the last mark is text."""
        text, self._sent_to = self._reader.text(self._sent_to), self._reader.at
        self._emit(kind, text)
        if said := text.rstrip():
            self._text_end = self._sent_to - len(text) + len(said)

    def _emit(self, kind: str, text: str) -> None:
        if self._pieces and self._pieces[-1][0] == kind != "call":
            self._pieces[-1][1].append(text)
        elif text:
            self._pieces.append((kind, [text]))
