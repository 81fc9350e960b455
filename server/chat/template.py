"""From a conversation to a prompt, through the model's own chat template."""

import inspect
from typing import Literal

from pydantic import Field, field_validator

from corelm.configs.errors import RequestError, first_line
from corelm.server.api.openai.fields import Body, Json
from corelm.server.api.service import Service
from corelm.server.chat.messages import MAX_MESSAGES, Message, for_template

MAX_TOOLS = 512
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Conversation(Body):
    not_implemented = dict.fromkeys(["chat_template", "documents", "mm_processor_kwargs"])

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    # Kept as sent, because templates print them.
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


def render(service: Service, chat: Conversation) -> str:
    pretrained, settings = service.tokenizer.pretrained, service.settings
    if not service.dialect.template:
        raise RequestError(
            "this model has no chat template: use /v1/completions or --chat-template"
        )
    if chat.add_generation_prompt and chat.continue_final_message:
        raise RequestError("set add_generation_prompt or continue_final_message, not both")
    effort = {"enable_thinking": chat.reasoning_effort != "none"} if chat.reasoning_effort else {}
    variables = {**settings.default_chat_template_kwargs, **effort, **chat.chat_template_kwargs}
    own = inspect.signature(pretrained.apply_chat_template).parameters
    if clash := sorted({*own, "self", "messages", "conversations"} & variables.keys()):
        raise RequestError(f"chat_template_kwargs cannot set {clash[0]}", "chat_template_kwargs")
    messages = for_template(chat.messages, chat.tools, service.dialect)
    starts_reply = chat.add_generation_prompt is not False and not chat.continue_final_message
    try:
        prompt: str = pretrained.apply_chat_template(
            messages,
            tools=chat.tools if chat.tools and service.dialect.knows_tools else None,
            chat_template=settings.chat_template,
            tokenize=False,
            add_generation_prompt=starts_reply,
            continue_final_message=chat.continue_final_message,
            **variables,
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise RequestError(f"the chat template failed: {first_line(error)}", "messages") from error
    return prompt
