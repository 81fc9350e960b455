"""OpenAI's messages, and their translation into what a chat template understands."""

import json
from typing import Any, Self

from pydantic import ConfigDict, Field, model_validator

from corelm.configs.errors import RequestError
from corelm.server.chat.dialect import Dialect
from corelm.server.chat.parsers.thought_marks import THINK_TAGS, ThoughtMarks
from corelm.server.chat.tool_prompt import (
    attach_tools,
    describe_tools,
    spell_out_calls,
    write_calls,
)
from corelm.server.chat.unreadable import Typed, placeholder
from corelm.server.schema import Json, Schema

MAX_MESSAGES = 10_000
TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text")
MAY_BE_SILENT = ("assistant", "function", "tool")


class ThoughtPart(Typed):
    known_types = ("text",)

    type: str
    text: str = ""


class Part(Typed):
    known_types = (*TEXT_PARTS, "thinking")

    type: str
    text: str = ""
    refusal: str = ""
    thinking: str | list[ThoughtPart] = ""

    @model_validator(mode="after")
    def _has_its_text(self) -> Self:
        if self.type in TEXT_PARTS and not self.model_fields_set & {"text", "refusal"}:
            raise ValueError("a text part needs the field text")
        return self

    def as_text(self) -> str:
        if self.type == "thinking":
            own = self.thinking
            return own if isinstance(own, str) else "".join(part.text for part in own)
        return self.text or self.refusal if self.type in TEXT_PARTS else placeholder(self.type)


class FunctionCall(Schema):
    name: str
    arguments: str | Json = ""

    def for_template(self, dialect: Dialect) -> Json:
        """Templates take arguments as an object. Text that is not a JSON object stays text."""
        arguments: Any = self.arguments or {}
        try:
            parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            parsed = None
        if dialect.calls and dialect.calls.lists_arguments:
            arguments = {"arguments": arguments}
        return {"name": self.name, "arguments": parsed if isinstance(parsed, dict) else arguments}


class CustomCall(Schema):
    name: str
    input: str


class ToolCall(Schema):
    id: str = ""
    function: FunctionCall | None = None
    custom: CustomCall | None = None

    def for_template(self, dialect: Dialect) -> Json:
        call = self.function
        if self.custom:
            call = FunctionCall(name=self.custom.name, arguments={"input": self.custom.input})
        if call is None:
            raise RequestError("each of tool_calls needs a function", "messages")
        call_id = dialect.calls.call_id(self.id) if dialect.calls else self.id
        return {"id": call_id, "type": "function", "function": call.for_template(dialect)}


class Message(Schema):
    model_config = ConfigDict(extra="allow")  # a template may know more fields

    role: str
    content: str | list[Part] = ""
    refusal: str = ""
    audio: Any = None  # an earlier reply's
    unreadable: list[str] = Field(default_factory=list)  # types that another API has replaced
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field(default_factory=list)
    function_call: FunctionCall | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role not in MAY_BE_SILENT and "content" not in self.model_fields_set:
            raise ValueError("a message needs the field content, and it cannot be null")
        return self

    def text(self, marks: ThoughtMarks | None = None) -> str:
        """Parts of thinking go between `marks`. Without those, a reply's are left to `thought`."""
        if isinstance(self.content, str):
            return self.content or self.refusal or (placeholder("audio") if self.audio else "")
        pieces, separator = [], ""
        for part in self.content:
            if part.type == "thinking" and marks:
                pieces += [marks.open, part.as_text(), marks.close]
                separator = ""
            elif part.type != "thinking" or self.role != "assistant":
                pieces += [separator, part.as_text()]
                separator = "\n"
        return "".join(pieces)

    def thought(self) -> str:
        parts = self.content if isinstance(self.content, list) and self.role == "assistant" else []
        in_parts = "\n".join(part.as_text() for part in parts if part.type == "thinking")
        return self.reasoning or self.reasoning_content or in_parts


def refuse_new_attachments(messages: list[Message]) -> None:
    """Only the user's last turn can still be changed. Straight after a tool's result, though, such
    a turn is how a client passes on what the tool has returned."""
    spoken = [m for m in messages if m.role not in ("system", "developer")]
    before = next((m.role for m in reversed(spoken) if m.role != "user"), "")
    if not spoken or spoken[-1].role != "user" or before in ("tool", "function"):
        return
    parts = [] if isinstance(content := spoken[-1].content, str) else content
    if others := [p.type for p in parts if p.type not in Part.known_types] + spoken[-1].unreadable:
        raise RequestError(f"only text is implemented: remove the {others[0][:50]}", "messages")


def with_tools_shown(turns: list[Json], tools: list[Json], dialect: Dialect) -> list[Json]:
    """Tools and calls that the template would drop are moved into the messages."""
    if not dialect.shows_past_calls:
        if dialect.calls and dialect.knows_tools and dialect.shows_results:
            turns = write_calls(turns, dialect.calls.write)
        else:
            turns = spell_out_calls(turns)
    if tools and not dialect.shows_tools:
        if dialect.calls and dialect.knows_tools:
            return attach_tools(turns, tools, dialect.calls.system_with_tools)
        return describe_tools(turns, tools)
    return turns


def as_turn(message: Message, dialect: Dialect) -> Json:
    role = message.role
    if not dialect.has_role(role):
        role = {"developer": "system", "function": "tool"}.get(role, role)
        if role not in ("system", "user", "assistant", "tool"):
            raise RequestError(
                f"the role {role[:50]!r} is unknown: use system, user, assistant or tool",
                "messages",
            )
    shows_how = role == "system" and dialect.thought and dialect.thought.is_part_of_text
    content = message.text(dialect.thought if shows_how else None)
    turn = {**(message.model_extra or {}), "role": role, "content": content}
    if dialect.calls and isinstance(call_id := turn.get("tool_call_id"), str):
        turn["tool_call_id"] = dialect.calls.call_id(call_id)
    if reasoning := message.thought():
        turn["reasoning_content"] = reasoning
    elif role == "assistant" and _mentions_thought_end(turn["content"]):
        turn["reasoning_content"] = ""  # or Qwen's templates drop all before the mark
    calls = message.tool_calls or (
        [ToolCall(function=message.function_call)] if message.function_call else []
    )
    if calls:
        turn["tool_calls"] = [call.for_template(dialect) for call in calls]
    return turn


def _mentions_thought_end(text: str) -> bool:
    return THINK_TAGS.close in text and not THINK_TAGS.starts(text)
