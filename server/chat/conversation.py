"""What a caller gives for one turn of a chat: messages, tools and options."""

from typing import Literal

from pydantic import Field, field_validator

from corelm.server.chat.messages import MAX_MESSAGES, Message
from corelm.server.schema import Json, Schema

MAX_TOOLS = 512
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Conversation(Schema):
    """Everything that the prompt depends on."""

    not_implemented = dict.fromkeys(["chat_template", "documents", "mm_processor_kwargs"])

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    # Kept as sent, because templates print them. One with `defer_loading` can be called, but is
    # not printed.
    tools: list[Json] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: Json = Field(default_factory=dict)

    @field_validator("tools")
    @classmethod
    def _functions_only(cls, tools: list[Json]) -> list[Json]:
        for tool in tools:
            function = tool.get("function")
            if tool.get("type", "function") != "function":
                raise ValueError(f"tools of type {tool['type']} are not implemented: use function")
            name = function.get("name") if isinstance(function, dict) else None
            if not (function and name and isinstance(name, str)):
                raise ValueError("each tool needs a function with a name")
            if not isinstance(function.get("parameters") or {}, dict):
                raise ValueError("a function's parameters are a JSON schema")
        return tools


class FunctionName(Schema):
    name: str


class NamedTool(Schema):
    type: Literal["function"] = "function"
    function: FunctionName


class TurnRequest(Conversation):
    """A conversation, and which tools the model may call next."""

    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    thinking_token_budget: int | None = Field(None, ge=0)

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")
