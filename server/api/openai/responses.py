"""POST /v1/responses, without storage."""

import time
import uuid
from collections.abc import Iterator
from itertools import count
from typing import Any

from fastapi import APIRouter, Request, Response

from corelm.configs.errors import PromptTooLongError, RequestError
from corelm.server.api.http.errors import OVERFLOW_CODE, fields_renamed
from corelm.server.api.http.event_stream import MEDIA_TYPE, encode_event
from corelm.server.api.http.reply import Reply
from corelm.server.api.http.service import Service, ServiceArg
from corelm.server.api.openai.chat import ChatBody
from corelm.server.api.openai.responses_input import OWN_NAMES, ResponsesBody
from corelm.server.chat.parsers.base import Piece
from corelm.server.engine.request import Event
from corelm.server.schema import Json

router = APIRouter()

# For each kind of piece: the type of its item, and the name of its events.
ITEM_TYPES = {"reasoning": "reasoning", "content": "message", "arguments": "function_call"}
TEXT_TYPES = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
}


@router.post("/v1/responses")
def create_response(body: ResponsesBody, service: ServiceArg, http: Request) -> Response:
    try:
        with fields_renamed(OWN_NAMES):
            return ResponseReply(service, body, chat := body.as_chat())
    except PromptTooLongError as error:
        if not chat.stream:
            raise
        http.state.error = error
        return _overflowed(service, http.state.id, error)


def _overflowed(service: Service, request_id: str, error: RequestError) -> Response:
    """A stream tells of an overflow in an event. Only by that does Codex know to compact."""
    response = {"id": f"resp_{request_id}", "object": "response", "created_at": int(time.time())}
    response |= {"model": service.model_names[0], "output": [], "tools": []}
    response |= {"tool_choice": "auto", "parallel_tool_calls": True}
    failure = {"status": "failed", "error": {"code": OVERFLOW_CODE, "message": str(error)}}
    stages: dict[str, Json] = {"created": {"status": "in_progress"}, "failed": failure}
    frames = (
        {"type": f"response.{name}", "sequence_number": number, "response": response | own}
        for number, (name, own) in enumerate(stages.items())
    )
    return Response("".join(encode_event(frame, True) for frame in frames), media_type=MEDIA_TYPE)


class ResponseReply(Reply):
    """Each frame is encoded before the next is made, so frames may share items that still grow."""

    names_events = True

    def __init__(self, service: Service, body: ResponsesBody, chat: ChatBody) -> None:
        request, turn = chat.prepare(service)
        super().__init__(service, request, chat.stream)
        self.asked, self.chat = body, chat
        self.request_id = chat.request_id or ""
        self.parser = turn.parser()
        self.numbers = count()
        self.items: list[Json] = []
        self.texts: list[str] | None = None  # of the last item, while it is open
        self.reasoning_tokens = 0
        self.status = "in_progress"

    def whole(self, events: list[Event]) -> Json:
        for event in events:
            list(self.frames(event))
        return self._response()

    def opening(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._frame(name, response=self._response())

    def sign_of_life(self) -> Iterator[Json]:
        yield self._frame("in_progress", response=self._response())

    def frames(self, event: Event) -> Iterator[Json]:
        was_reasoning = self.parser.is_reasoning
        for piece in self.parser.read(event):
            yield from self._add(piece)
        self.reasoning_tokens += len(event.token_ids) * (was_reasoning or self.parser.is_reasoning)
        if event.finish_reason:
            is_incomplete = self.chat.is_incomplete(event, self.parser)
            self.status = "incomplete" if is_incomplete else "completed"
            yield from self._close_item(self.status)

    def closing(self, error: RequestError | None) -> Iterator[Json]:
        self.status = "failed" if error else self.status
        failure = {"error": {"code": "server_error", "message": str(error)}} if error else {}
        yield self._frame(self.status, response=self._response() | failure)

    def _add(self, piece: Piece) -> Iterator[Json]:
        if piece.kind == "unfinished":
            yield from self._close_item("incomplete")
            return
        kind = ITEM_TYPES.get(piece.kind)
        if not self.items or self.items[-1]["type"] != kind:
            yield from self._close_item("completed")
            yield from self._open_item(kind or "function_call", piece.text)
        if kind and self.texts is not None:
            self.texts.append(piece.text)
            yield self._item_frame(f"{TEXT_TYPES[kind]}.delta", delta=piece.text)

    def _open_item(self, kind: str, name: str) -> Iterator[Json]:
        key = uuid.uuid4().hex[:24]
        by_kind: dict[str, Json] = {
            "reasoning": {"id": f"rs_{key}", "summary": [], "content": []},
            "message": {"id": f"msg_{key}", "role": "assistant", "content": []},
            "function_call": {
                "id": f"fc_{key}",
                "call_id": f"call_{key}",
                "name": name,
                "arguments": "",
            },
        }
        item = {"type": kind, "status": "in_progress"} | by_kind[kind]
        groups = (group for tool, group in self.asked.functions if tool.get("name") == name)
        if kind == "function_call" and (namespace := next(groups, None)):
            item["namespace"] = namespace
        self.items.append(item)
        self.texts = []
        yield self._frame("output_item.added", output_index=len(self.items) - 1, item=item)
        if kind != "function_call":
            notes: Json = {"annotations": []} if kind == "message" else {}
            item["content"] = [{"type": TEXT_TYPES[kind], "text": ""} | notes]
            yield self._item_frame("content_part.added", part=item["content"][0])

    def _close_item(self, status: str) -> Iterator[Json]:
        if self.texts is None:
            return
        item, text, self.texts = self.items[-1], "".join(self.texts), None
        done = f"{TEXT_TYPES[item['type']]}.done"
        if item["type"] == "function_call":
            item["arguments"] = text
            yield self._item_frame(done, name=item["name"], arguments=text)
        else:
            item["content"][0]["text"] = text
            yield self._item_frame(done, text=text)
            yield self._item_frame("content_part.done", part=item["content"][0])
        item["status"] = status
        yield self._frame("output_item.done", output_index=len(self.items) - 1, item=item)

    def _item_frame(self, event: str, /, **fields: Any) -> Json:
        item = self.items[-1]
        fields |= {"content_index": 0} if "content" in item else {}
        fields |= {"logprobs": []} if event.startswith("output_text") else {}
        return self._frame(event, item_id=item["id"], output_index=len(self.items) - 1, **fields)

    def _frame(self, event: str, /, **fields: Any) -> Json:
        return {"type": f"response.{event}", "sequence_number": next(self.numbers)} | fields

    def _response(self) -> Json:
        asked, params = self.asked, self.request.params
        usage = {
            "input_tokens": self.prompt_tokens,
            "output_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }
        cut_off = {"reason": "max_output_tokens"} if self.status == "incomplete" else None
        echoed = {"instructions", "max_output_tokens", "metadata", "text", "tool_choice", "tools"}
        return asked.model_dump(include=echoed) | {
            "id": f"resp_{self.request_id}",
            "object": "response",
            "created_at": self.created,
            "model": self.service.model_names[0],
            "status": self.status,
            "error": None,
            "incomplete_details": cut_off,
            "output": self.items,
            "parallel_tool_calls": self.chat.parallel_tool_calls,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "store": False,
            "usage": None if self.status == "in_progress" else usage,
        }
