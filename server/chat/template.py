"""From a conversation to a prompt, through the model's own chat template."""

import inspect
import re
from functools import partial
from typing import Any

from corelm.configs.chat import ChatConfig
from corelm.configs.errors import RequestError, first_line
from corelm.server.chat.conversation import Conversation
from corelm.server.chat.dialect import Dialect, ends_in_thought
from corelm.server.chat.messages import for_template
from corelm.server.chat.parsers.base import THINK_CLOSE, THINK_OPEN
from corelm.server.schema import Json
from corelm.server.text.tokenizer import Tokenizer

OPENED_THOUGHT = re.compile(rf"{THINK_OPEN}\s*({THINK_CLOSE}\s*)?\Z")


class ChatTemplate:
    """Safe to use from any thread."""

    def __init__(self, tokenizer: Tokenizer, settings: ChatConfig) -> None:
        self.tokenizer = tokenizer
        self._settings = settings
        template = settings.chat_template or tokenizer.chat_template
        probe = partial(self._apply, **settings.default_chat_template_kwargs)
        self.dialect = Dialect.of(template, settings, probe)

    def render(self, chat: Conversation) -> str:
        pretrained, settings = self.tokenizer.pretrained, self._settings
        if not self.dialect.template:
            raise RequestError(
                "this model has no chat template: use /v1/completions or --chat-template"
            )
        if chat.add_generation_prompt and chat.continue_final_message:
            raise RequestError("set add_generation_prompt or continue_final_message, not both")
        effort = (
            {"enable_thinking": chat.reasoning_effort != "none"} if chat.reasoning_effort else {}
        )
        variables = {**settings.default_chat_template_kwargs, **effort, **chat.chat_template_kwargs}
        own = inspect.signature(pretrained.apply_chat_template).parameters
        if clash := sorted({*own, "self", "messages", "conversations"} & variables.keys()):
            raise RequestError(
                f"chat_template_kwargs cannot set {clash[0]}", "chat_template_kwargs"
            )
        # A template would wrap an unfinished thought in marks of its own, so it does not get one.
        last = chat.messages[-1].text() if chat.continue_final_message else ""
        thought = (
            last if self.dialect.thinks and ends_in_thought(last) and chat.messages[1:] else ""
        )
        given = chat.messages[:-1] if thought else chat.messages
        messages = for_template(given, chat.tools, self.dialect)
        continues = chat.continue_final_message and not thought
        starts_reply = bool(thought) or not (continues or chat.add_generation_prompt is False)
        try:
            prompt = self._apply(
                messages,
                chat.tools if chat.tools and self.dialect.shows_tools else None,
                add_generation_prompt=starts_reply,
                continue_final_message=continues,
                **variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(
                f"the chat template failed: {first_line(error)}", "messages"
            ) from error
        return OPENED_THOUGHT.sub("", prompt) + thought if thought else prompt

    def _apply(self, messages: list[Json], tools: list[Json] | None, /, **options: Any) -> str:
        template, pretrained = self._settings.chat_template, self.tokenizer.pretrained
        prompt: str = pretrained.apply_chat_template(
            messages, tools=tools, chat_template=template, tokenize=False, **options
        )
        return prompt
