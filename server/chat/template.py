"""From a conversation to a prompt, through the model's own chat template."""

import inspect

from corelm.configs.chat import ChatConfig
from corelm.configs.errors import RequestError, first_line
from corelm.server.chat.conversation import Conversation
from corelm.server.chat.dialect import Dialect
from corelm.server.chat.messages import for_template
from corelm.server.text.tokenizer import Tokenizer


class ChatTemplate:
    """Safe to use from any thread."""

    def __init__(self, tokenizer: Tokenizer, settings: ChatConfig) -> None:
        self.tokenizer = tokenizer
        self.dialect = Dialect.of(settings.chat_template or tokenizer.chat_template, settings)
        self._settings = settings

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
        messages = for_template(chat.messages, chat.tools, self.dialect)
        starts_reply = chat.add_generation_prompt is not False and not chat.continue_final_message
        try:
            prompt: str = pretrained.apply_chat_template(
                messages,
                tools=chat.tools if chat.tools and self.dialect.knows_tools else None,
                chat_template=settings.chat_template,
                tokenize=False,
                add_generation_prompt=starts_reply,
                continue_final_message=chat.continue_final_message,
                **variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(
                f"the chat template failed: {first_line(error)}", "messages"
            ) from error
        return prompt
