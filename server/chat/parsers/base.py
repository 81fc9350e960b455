"""Splits a model's output into reasoning, content and tool calls, as it arrives.

It takes one character at a time, so the result does not depend on how the output is chunked.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum

from corelm.server.schema import Json
from corelm.server.text.grammar import Grammar

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


class Thinking(Enum):
    """Whether the reply starts in reasoning."""

    OFF = "off"
    MAY_START = "may start"
    STARTED = "started"


@dataclass
class Piece:
    kind: str  # reasoning, content, call (the text is its name) or arguments (of the last call)
    text: str


class OutputParser:
    """Newlines next to a mark belong to the mark. Each form of tool calls is a subclass."""

    open = close = ""  # the marks before and after a call
    other_opens: tuple[str, ...] = ()  # text that also starts a call, and is a part of it
    lists_arguments = False  # True if its template loops over the arguments, and so needs an object
    tools_in_system = False  # True if its template takes the tools from the system message

    def __init__(self, thinking: Thinking, functions: Sequence[Json] = (), one_call: bool = False):
        self.calls_made = 0
        self.is_in_call = False
        self._functions = functions
        self._one_call = one_call
        self._pieces: list[tuple[str, list[str]]] = []
        self._held = self._opened_by = ""
        self._opens = (self.open, *self.other_opens) if self.open else ()
        self._state: Callable[[], None] = {
            Thinking.OFF: self._content_start,
            Thinking.MAY_START: self._undecided,
            Thinking.STARTED: self._after_mark(self._reasoning),
        }[thinking]

    @classmethod
    def recognizes(cls, template: str) -> bool:
        """Whether a chat template writes tool calls in this form."""
        raise NotImplementedError

    @classmethod
    def call_rule(cls, grammar: Grammar, function: Json) -> str:
        """The grammar of a valid call, between its marks."""
        raise NotImplementedError

    @classmethod
    def calls_rule(cls, calls: list[str], mark: Callable[[str], str], one_call: bool) -> str:
        """The grammar of all that follows the first opening mark. `mark` gives a mark's own."""
        call = f'"\\n" ({" | ".join(calls)}) "\\n" {mark(cls.close)}'
        return call if one_call else f'{call} ("\\n" {mark(cls.open)} {call})*'

    @classmethod
    def marks(cls) -> tuple[str, ...]:
        """All that it must see, even where they are special tokens."""
        return cls.open, cls.close

    @classmethod
    def call_id(cls, given: str) -> str:
        """A client's id of a call, as the template wants it."""
        return given

    @classmethod
    def write(cls, calls: list[Json]) -> str:
        """Past calls, for a template that has tools, but would drop these."""
        texts = (json.dumps(call, ensure_ascii=False) for call in calls)
        return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in texts)

    @classmethod
    def call_pattern(cls) -> str:
        """A regular expression for any text in which a call starts."""
        return f"(?s:.*({'|'.join(map(re.escape, (cls.open, *cls.other_opens)))}).*)"

    @property
    def is_reasoning(self) -> bool:
        return self._state in (self._reasoning, self._call_in_reasoning)

    def feed(self, text: str, is_last: bool = False) -> list[Piece]:
        self._take(text)
        if is_last:
            self._finish()
        pieces, self._pieces = self._pieces, []
        return [Piece(kind, "".join(parts)) for kind, parts in pieces]

    def _take(self, text: str) -> None:
        for character in text:
            self._held += character
            self._state()

    def _move_to(self, state: Callable[[], None]) -> None:
        """Changes state, and gives the held text to the new state."""
        held, self._held, self._state = self._held, "", state
        self._take(held)

    def _emit(self, kind: str, text: str) -> None:
        if kind in ("call", "arguments") and self._one_call and self.calls_made > 1:
            return
        if self._pieces and self._pieces[-1][0] == kind != "call":
            self._pieces[-1][1].append(text)
        elif text:
            self._pieces.append((kind, [text]))

    def _reaches(self, kind: str, *marks: str) -> str:
        """Emits what cannot be the start of a mark. Returns the mark, once all of it has come."""
        while not any(mark.startswith(self._held.lstrip("\n")) for mark in marks):
            self._emit(kind, self._held[0])
            self._held = self._held[1:]
        return self._held.lstrip("\n") if self._held.lstrip("\n") in marks else ""

    def _after_mark(self, state: Callable[[], None]) -> Callable[[], None]:
        def skip_newlines() -> None:
            self._held = self._held.lstrip("\n")
            if self._held:
                self._move_to(state)

        return skip_newlines

    def _undecided(self) -> None:
        if self._held.lstrip() == THINK_OPEN:
            self._held, self._state = "", self._after_mark(self._reasoning)
        elif not THINK_OPEN.startswith(self._held.lstrip()):
            self._move_to(self._content_start)

    def _reasoning(self) -> None:
        mark = self._reaches("reasoning", THINK_CLOSE, *self._opens)
        if mark == THINK_CLOSE:
            self._held, self._state = "", self._after_mark(self._content_start)
        elif mark:
            self._state = self._call_in_reasoning

    def _call_in_reasoning(self) -> None:
        """It is only a thought if the reasoning is closed after it. Else the reply ends on it."""
        if self._held.endswith(THINK_CLOSE):
            self._emit("reasoning", self._held.removesuffix(THINK_CLOSE).rstrip("\n"))
            self._held, self._state = "", self._after_mark(self._content_start)

    def _content_start(self) -> None:
        self._move_to(self._content)

    def _content(self) -> None:
        if not self.open:
            self._emit("content", self._held)
            self._held = ""
        elif mark := self._reaches("content", *self._opens):
            self._opened_by = self.open if mark == self.open else ""
            self._held = "" if mark == self.open else mark
            self._state = self._call_head

    def _call_head(self) -> None:
        """Reads on from the opening mark. After the arguments comes `_call_tail`."""
        raise NotImplementedError

    def _begin_call(self, name: str) -> None:
        self.calls_made += 1
        self.is_in_call = True
        self._emit("call", name)

    def _call_tail(self) -> None:
        self._held = self._held.lstrip("} \t\r\n")
        if self._held and self._held == self.close:
            self._held, self._state = "", self._after_mark(self._content)
        elif not self.close.startswith(self._held):
            self._move_to(self._content)

    def _whole_call(self) -> None:
        """What `_call_head` could not read goes back to being content."""
        self._emit("content", self._opened_by + self._held)
        self._held = ""

    def _finish(self) -> None:
        if self._state == self._call_in_reasoning:
            self._move_to(self._content)
        if self._state == self._call_head:
            self._whole_call()
        elif self._state != self._call_tail and not self.is_in_call:
            self._emit("reasoning" if self.is_reasoning else "content", self._held)
        self._held = ""
