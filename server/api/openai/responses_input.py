"""A body for /v1/responses, and the chat request that means the same."""

import json
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field

from corelm.configs.errors import RequestError
from corelm.server.api.openai.chat import ChatBody
from corelm.server.api.openai.fields import GenerationBody
from corelm.server.chat.messages import MAX_MESSAGES, Part
from corelm.server.chat.unreadable import Typed, placeholder
from corelm.server.notices import log_once
from corelm.server.schema import Json, Schema

# Sampling fields that vLLM takes here too, with chat's meaning.
SHARED_FIELDS = GenerationBody.model_fields.keys() - {"stream_options"}
SHARED_FIELDS |= {"chat_template_kwargs", "parallel_tool_calls", "thinking_token_budget"}

CALLS = ("function_call", "custom_tool_call")
RESULTS = ("function_call_output", "custom_tool_call_output")

# What errors should call chat's fields.
OWN_NAMES = {
    "messages": "input",
    "prompt": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}


class Item(Typed):
    """It has the fields of every known type."""

    known_types = ("message", "reasoning", *CALLS, *RESULTS)

    type: str = "message"
    role: str = "user"
    content: str | list[Part] | None = None
    summary: list[Part] = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    arguments: str | Json = ""
    input: Any = ""
    output: str | list[Part] | Json = ""

    def as_call(self) -> Json:
        is_custom = self.type == "custom_tool_call"
        arguments = {"input": self.input} if is_custom else self.arguments
        return {"id": self.call_id, "function": {"name": self.name, "arguments": arguments}}

    def as_result(self) -> Json:
        is_object = isinstance(self.output, dict)
        content = json.dumps(self.output, ensure_ascii=False) if is_object else self.output
        return {"role": "tool", "tool_call_id": self.call_id, "content": content}


class Text(Schema):
    not_implemented = {"verbosity": "medium"}
    format: Json = Field(default_factory=lambda: {"type": "text"})


class Reasoning(Schema):
    effort: str | None = None


class ResponsesBody(Schema, extra="allow"):
    # Most of these need storage.
    not_implemented = (
        GenerationBody.not_implemented
        | dict.fromkeys(["context_management", "conversation", "image", "max_tool_calls"])
        | dict.fromkeys(["moderation", "previous_response_id", "prompt"])
        | {"background": False, "top_logprobs": 0, "truncation": "disabled", "n": 1}
        | dict.fromkeys(["prompt_logprobs", "response_format"])
        | {"include_reasoning": True, "return_token_ids": False}
    )

    input: str | Annotated[list[Item], Field(max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[Json] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    metadata: dict[str, str] = Field(default_factory=dict)
    # There is no encrypted reasoning to add: items carry it in the clear.
    include: list[Literal["reasoning.encrypted_content"]] = Field(default_factory=list)

    @cached_property
    def functions(self) -> list[tuple[Json, str | None]]:
        """The tools that can work here, each with its namespace. Coding agents send others too."""
        listed: list[tuple[Any, str | None]] = []
        for tool in self.tools:
            is_group = tool.get("type") == "namespace" and isinstance(tool.get("tools"), list)
            listed += [(t, tool.get("name")) for t in tool["tools"]] if is_group else [(tool, None)]
        kinds = [str(tool.get("type")) if isinstance(tool, dict) else "?" for tool, _ in listed]
        others = sorted({kind[:50] for kind in kinds} - {"function"})
        if others and "function" not in kinds:
            raise RequestError(
                f"tools of type {others[0]} are not implemented: use function", "tools"
            )
        if others:
            log_once(f"Ignoring tools of the types {others[:9]!r}: only functions are implemented.")
        kept = [pair for pair, kind in zip(listed, kinds, strict=True) if kind == "function"]
        homes: dict[str, str | None] = {}
        for tool, namespace in kept:
            if homes.setdefault(name := str(tool.get("name")), namespace) != namespace:
                raise RequestError(f"two namespaces have a tool {name[:50]!r}: rename one", "tools")
        return kept

    def as_chat(self) -> ChatBody:
        shared = {k: v for k, v in (self.model_extra or {}).items() if k in SHARED_FIELDS}
        wanted, choice = self.text.format, self.tool_choice
        return ChatBody.model_validate(
            shared
            | {
                "messages": self._messages(),
                "max_tokens": self.max_output_tokens,
                "tools": [_nested(tool) for tool, _ in self.functions],
                "tool_choice": choice if isinstance(choice, str) else _nested(choice),
                "response_format": {"type": wanted.get("type"), "json_schema": wanted},
                "reasoning_effort": self.reasoning.effort,
            }
        )

    def _messages(self) -> list[Json]:
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})

        def assistant_turn(lacks: set[str]) -> Json:
            """Reasoning, text and calls come as items of their own, in that order."""
            if not messages or messages[-1]["role"] != "assistant" or lacks & messages[-1].keys():
                messages.append({"role": "assistant"})
            return messages[-1]

        for item in [Item(content=self.input)] if isinstance(self.input, str) else self.input:
            if item.type in CALLS:
                assistant_turn(set()).setdefault("tool_calls", []).append(item.as_call())
            elif item.type in RESULTS:
                messages.append(item.as_result())
            elif item.type == "item_reference":
                raise RequestError("nothing is stored: send the item, not its id", "input")
            elif item.type == "reasoning":
                parts = item.content or item.summary
                text = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
                assistant_turn({"reasoning", "content", "tool_calls"})["reasoning"] = text
            elif item.type != "message":
                messages.append({"role": "user", "content": placeholder(item.type)})
            elif item.role == "assistant":
                assistant_turn({"content", "tool_calls"})["content"] = item.content
            else:
                messages.append({"role": item.role, "content": item.content})
        return messages


def _nested(flat: Json) -> Json:
    """A tool or a choice of tool, in chat's form."""
    return {"type": flat.get("type"), "function": {k: v for k, v in flat.items() if k != "type"}}
