"""A body for /v1/chat/completions."""

from typing import Literal

from pydantic import Field

from corelm.server.api.openai.fields import Body, GenerationBody
from corelm.server.chat.template import Conversation


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class ChatBody(GenerationBody, Conversation):
    not_implemented = (
        GenerationBody.not_implemented
        | Conversation.not_implemented
        | dict.fromkeys(["audio", "functions", "moderation", "prediction", "web_search_options"])
        | {"function_call": "none", "modalities": ["text"], "verbosity": "medium"}
    )

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    echo: bool = False
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")
