"""POST /v1/chat/completions."""

import uuid
from collections import defaultdict
from collections.abc import Iterator

from fastapi import APIRouter, Response

from corelm.model.sampling.scores import Score
from corelm.server.api.http.errors import fields_renamed
from corelm.server.api.openai.chat_input import ChatBody, NamedTool
from corelm.server.api.openai.choices import ChoicesReply, logprob
from corelm.server.api.openai.fields import Json
from corelm.server.api.service import Service, ServiceArg
from corelm.server.chat.parsers.base import OutputParser
from corelm.server.chat.turn import Turn, plan_turn
from corelm.server.engine.request import Event

router = APIRouter()


@router.post("/v1/chat/completions")
def create_chat_completion(body: ChatBody, service: ServiceArg) -> Response:
    limit = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
    with fields_renamed({"max_tokens": limit, "logprobs": "top_logprobs", "prompt": "messages"}):
        return ChatReply(service, body, plan_turn(service, body))


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    asked: ChatBody

    def __init__(self, service: Service, body: ChatBody, turn: Turn) -> None:
        super().__init__(service, body, turn.request)
        self.role, last = service.settings.response_role, body.messages[-1]
        self.echoed = last.text() if body.echo and last.role == self.role else ""
        self.parsers: defaultdict[int, OutputParser] = defaultdict(turn.parser)
        self.calls_sent: defaultdict[int, int] = defaultdict(int)

    def whole(self, events: list[Event]) -> Json:
        return super().whole(events) | self.prompt_fields(events[0])

    def frames(self, event: Event) -> Iterator[Json]:
        about_prompt = {} if self.begun else self.prompt_fields(event)
        for frame in super().frames(event):
            yield frame | about_prompt
            about_prompt = {}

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
        delta = self._delta(event)
        if delta or event.scores or event.finish_reason or self.asked.return_token_ids:
            yield self._choice(event) | {"delta": delta}

    def _delta(self, event: Event) -> Json:
        delta: Json = {}
        calls: dict[int, Json] = {}
        for piece in self.parsers[event.choice].feed(event.text, event.finish_reason is not None):
            if piece.kind in ("call", "arguments"):
                self.calls_sent[event.choice] += piece.kind == "call"
                index = self.calls_sent[event.choice] - 1
                call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
                call["function"]["name" if piece.kind == "call" else "arguments"] = piece.text
                if piece.kind == "call":
                    call |= {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
            elif piece.kind == "content" or self.asked.include_reasoning:
                delta[piece.kind] = delta.get(piece.kind, "") + piece.text
        return delta | ({"tool_calls": [*calls.values()]} if calls else {})

    def _choice(self, event: Event) -> Json:
        entries = [
            self._entry(scores.chosen) | {"top_logprobs": [*map(self._entry, scores.top)]}
            for scores in event.scores
        ]
        choice = self.common_fields(event) | {"logprobs": {"content": entries} if entries else None}
        parser = self.parsers[event.choice]
        ended_on_calls = (
            event.finish_reason == "stop" and parser.calls_made and not parser.is_in_call
        )
        if ended_on_calls and not isinstance(self.asked.tool_choice, NamedTool):
            choice["finish_reason"] = "tool_calls"
        return choice

    def _entry(self, score: Score) -> Json:
        raw = self.service.tokenizer.token_text(score.token_id).encode()
        return {
            "token": self.token_text(score.token_id),
            "logprob": logprob(score),
            "bytes": [*raw],
        }
