"""One turn of a chat: the request that it makes, and how to read the reply."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from corelm.configs.errors import RequestError
from corelm.server.api.openai.chat_input import ChatBody, NamedTool
from corelm.server.api.openai.fields import Json
from corelm.server.api.service import Service
from corelm.server.chat.parsers.base import OutputParser
from corelm.server.chat.template import render
from corelm.server.chat.turn_grammar import TurnGrammar
from corelm.server.engine.request import EngineRequest


@dataclass(frozen=True)
class Turn:
    request: EngineRequest
    parser: Callable[[], OutputParser]  # makes one for each choice


def plan_turn(service: Service, body: ChatBody) -> Turn:
    service.check_model(body.model)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs: true", "top_logprobs")
    functions = _callable_functions(body)
    calls = service.dialect.calls if functions else None
    if functions and not calls:
        raise RequestError("this model's form of tool calls is not implemented", "tools")
    text = render(service, body)
    continued = body.messages[-1].text() if body.continue_final_message else None
    thinking = service.dialect.thinking_after(text, continued)
    one_call = isinstance(body.tool_choice, NamedTool) or not body.parallel_tool_calls
    request = service.request(
        body,
        [service.encode(body, text, body.add_special_tokens)],
        TurnGrammar(service, body, thinking).build(functions, calls, one_call),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        stop=() if body.must_call else body.stop,  # it could only cut the call short
    )
    return Turn(request, partial(calls or OutputParser, thinking, functions, one_call))


def _callable_functions(body: ChatBody) -> list[Json]:
    choice, functions = body.tool_choice, [tool["function"] for tool in body.tools]
    if isinstance(choice, NamedTool):
        functions = [function for function in functions if function["name"] == choice.function.name]
    if not functions and body.must_call:
        raise RequestError(
            "tool_choice asks for a function that tools does not hold", "tool_choice"
        )
    return [] if choice == "none" else functions
