"""A body for /v1/messages, and the turn of a chat that means the same."""

import re
from typing import Annotated, Literal

from pydantic import Field

from corelm.configs.structured_outputs import StructuredOutputsParams
from corelm.server.api.anthropic.history import Block, Message, joined_text
from corelm.server.chat.conversation import MAX_TOOLS, Effort, TurnRequest
from corelm.server.chat.messages import MAX_MESSAGES
from corelm.server.notices import log_once
from corelm.server.schema import Json, Schema
from corelm.server.text.grammar import Grammar

# A coding agent starts its system prompt with this and a checksum, which would defeat the cache.
BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header.*\n*")
CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Tool(Schema):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json = Field(default_factory=dict)
    strict: bool = False
    defer_loading: bool = False

    def as_chat(self) -> Json:
        function = {
            "name": self.name,
            "description": self.description,
            "parameters": self.input_schema,
        }
        return {
            "type": "function",
            "function": function | ({"strict": True} if self.strict else {}),
        }


class ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Schema):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = Field(default=None, ge=0)

    @property
    def is_on(self) -> bool:
        return self.type in ("enabled", "adaptive")


class OutputFormat(Schema):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Schema):
    format: OutputFormat | None = None
    effort: Effort | None = None


class CountBody(Schema):
    not_implemented = dict.fromkeys(["container", "mcp_servers"])

    model: str | None = None
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: str | list[Block] = ""
    tools: list[Tool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    context_management: Json | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)

    def as_turn(self) -> TurnRequest:
        self._log_what_is_ignored()
        own = [tool for tool in self.tools if tool.type == "custom"]
        functions = {tool.name: tool.as_chat()["function"] for tool in own}
        # Deferred tools are found by a search. If that is left to the server, all have to be shown.
        may_defer = not any(tool.type.startswith("tool_search") for tool in self.tools)
        deferred = {"defer_loading": True} if may_defer else {}
        system = BILLING_HEADER.sub("", joined_text(self.system, functions))
        messages = [{"role": "system", "content": system}] if system else []
        messages += [turn for message in self.messages for turn in message.as_chat(functions)]
        choice, last = self.tool_choice, messages[-1]
        effort = (self.output_config.effort or "medium") if self.thinking.is_on else "none"
        return TurnRequest.model_validate(
            {
                "messages": messages,
                "tools": [
                    tool.as_chat() | (deferred if tool.defer_loading else {}) for tool in own
                ],
                "tool_choice": CHOICES.get(choice.type) or {"function": {"name": choice.name}},
                "parallel_tool_calls": not choice.disable_parallel_tool_use,
                "reasoning_effort": effort,
                "thinking_token_budget": self.thinking.budget_tokens,
                "continue_final_message": last["role"] == "assistant",
                "chat_template_kwargs": self.chat_template_kwargs,
            }
        )

    def _log_what_is_ignored(self) -> None:
        """Coding agents send these with every request, so a refusal would lock them out."""
        names = ["context_management"] if self.context_management else []
        names += sorted({tool.type[:50] for tool in self.tools} - {"custom"})[:9]
        for name in names:
            log_once(f"Ignoring {name!r}: not implemented.")


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=0)  # 0 only fills the prefix cache
    stream: bool = False
    stop_sequences: Annotated[list[str], Field(fail_fast=True)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    output_format: OutputFormat | None = None  # the earlier name of output_config.format

    def grammar(self) -> Grammar | None:
        if wanted := self.output_config.format or self.output_format:
            return Grammar.of(StructuredOutputsParams(json=wanted.definition), "output_config")
        return None
