"""POST /v1/chat/completions."""

import uuid
from collections import defaultdict
from collections.abc import Iterator

from fastapi import APIRouter, Response
from pydantic import Field

from corelm.configs.errors import RequestError
from corelm.server.api.http.errors import fields_renamed
from corelm.server.api.http.service import Service, ServiceArg
from corelm.server.api.openai.choices import ChoicesReply
from corelm.server.api.openai.fields import GenerationBody
from corelm.server.chat.conversation import NamedTool, TurnRequest
from corelm.server.chat.parsers.base import OutputParser
from corelm.server.chat.turn import Turn, plan_turn
from corelm.server.engine.request import EngineRequest, Event
from corelm.server.schema import Json

router = APIRouter()


class ChatBody(GenerationBody, TurnRequest):
    not_implemented = (
        GenerationBody.not_implemented
        | TurnRequest.not_implemented
        | dict.fromkeys(["audio", "functions", "moderation", "prediction", "web_search_options"])
        | {"function_call": "none", "modalities": ["text"], "verbosity": "medium"}
    )

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    echo: bool = False
    include_reasoning: bool = True

    def prepare(self, service: Service) -> tuple[EngineRequest, Turn]:
        service.check_model(self.model)
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs: true", "top_logprobs")
        turn = plan_turn(service.chat_template, self, answer := self.grammar())
        # The grammar that only forbids calls would also end the reply at its EOS.
        is_free = self.ignore_eos and self.tool_choice == "none" and not answer
        request = self.engine_request(
            service,
            [self.encode(service, turn.prompt, self.add_special_tokens)],
            None if is_free else turn.grammar,
            turn.form,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            stop=() if self.must_call else self.stop,  # it could only cut the call short
        )
        return request, turn

    def is_incomplete(self, last: Event, parser: OutputParser) -> bool:
        """Whether the reply ran out of tokens, or a stop cut short what has a schema."""
        if last.finish_reason == "length" or not parser.is_cut:
            return parser.is_cut
        if parser.calls_made:
            return not parser.has_whole_calls
        return self.must_call


@router.post("/v1/chat/completions")
def create_chat_completion(body: ChatBody, service: ServiceArg) -> Response:
    limit = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
    with fields_renamed({"max_tokens": limit, "logprobs": "top_logprobs", "prompt": "messages"}):
        return ChatReply(service, body)


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    asked: ChatBody

    def __init__(self, service: Service, body: ChatBody) -> None:
        request, turn = body.prepare(service)
        super().__init__(service, body, request)
        self.role, last = service.settings.response_role, body.messages[-1]
        self.echoed = last.text() if body.echo and last.role == self.role else ""
        self.parsers: defaultdict[int, OutputParser] = defaultdict(turn.parser)
        self.finished: set[int] = set()
        self.calls_sent: defaultdict[int, int] = defaultdict(int)

    def whole(self, events: list[Event]) -> Json:
        return super().whole(events) | self.prompt_fields(events[0])

    def opening(self) -> Iterator[Json]:
        if self.asked.prompt_logprobs is None:  # else the first chunk has to wait for them
            yield from self.frames(Event(self.request, 0))

    def sign_of_life(self) -> Iterator[Json]:
        if unfinished := self.begun - self.finished:
            yield self.chunk(self._choice(Event(self.request, min(unfinished))) | {"delta": {}})

    def frames(self, event: Event) -> Iterator[Json]:
        about_prompt = {} if self.begun else self.prompt_fields(event)
        for frame in super().frames(event):
            yield frame | about_prompt
            about_prompt = {}
        if event.finish_reason:
            self.finished.add(event.choice)

    def whole_choice(self, total: Event) -> Json:
        delta = self._delta(total)
        content = self.echoed + delta.pop("content", "")
        for call in delta.get("tool_calls", ()):
            del call["index"]
        has_more = bool(delta)
        message = {
            "role": self.role,
            "content": content or (None if has_more else ""),
            "reasoning": None,
            "refusal": None,
        }
        return self._choice(total) | {"message": message | delta}

    def chunk_choices(self, event: Event) -> Iterator[Json]:
        if event.choice not in self.begun:
            opening = self._choice(Event(self.request, event.choice))
            yield opening | {"delta": {"role": self.role, "content": self.echoed}}
        delta, has_ids = self._delta(event), self.asked.return_token_ids and event.token_ids
        if delta or event.scores or event.finish_reason or has_ids:
            yield self._choice(event) | {"delta": delta}

    def _delta(self, event: Event) -> Json:
        delta: Json = {}
        calls: dict[int, Json] = {}
        with_reasoning = self.asked.include_reasoning
        for piece in self.parsers[event.choice].read(event):
            if piece.kind in ("call", "arguments"):
                self.calls_sent[event.choice] += piece.kind == "call"
                index = self.calls_sent[event.choice] - 1
                call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
                call["function"]["name" if piece.kind == "call" else "arguments"] = piece.text
                if piece.kind == "call":
                    call |= {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
            elif piece.kind == "content" or (piece.kind == "reasoning" and with_reasoning):
                delta[piece.kind] = delta.get(piece.kind, "") + piece.text
        return delta | ({"tool_calls": [*calls.values()]} if calls else {})

    def _choice(self, event: Event) -> Json:
        logprobs = self.logprobs.for_chat(event.scores) if event.scores else None
        choice = self.common_fields(event) | {"logprobs": logprobs}
        parser = self.parsers[event.choice]
        if event.finish_reason and self.asked.is_incomplete(event, parser):
            choice["finish_reason"] = "length"
        elif event.finish_reason and parser.has_whole_calls:
            is_named = isinstance(self.asked.tool_choice, NamedTool)
            choice["finish_reason"] = "stop" if is_named else "tool_calls"
        return choice
