"""A reply in Anthropic's format: a message of content blocks, or the events that build one."""

import json
import uuid
from collections.abc import Iterator
from itertools import count
from typing import Any

from corelm.configs.errors import PromptTooLongError, RequestError
from corelm.server.api.http.reply import Reply
from corelm.server.api.http.service import Service
from corelm.server.chat.parsers.base import OutputParser, Piece
from corelm.server.engine.request import EngineRequest, Event
from corelm.server.schema import Json

ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
PINGS_PER_DELTA = 24  # two to four minutes
# For each kind of piece: the type of its block, the type of its deltas, and their field.
FORMS = {
    "reasoning": ("thinking", "thinking_delta", "thinking"),
    "content": ("text", "text_delta", "text"),
    "arguments": ("tool_use", "input_json_delta", "partial_json"),
}


def error_body(error: RequestError) -> Json:
    kind = ERROR_TYPES.get(error.status, "invalid_request_error")
    message = str(error)
    if isinstance(error, PromptTooLongError):
        message = f"prompt is too long: {error.tokens} tokens > {error.context - 1} maximum"
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessageReply(Reply):
    names_events = True

    def __init__(
        self, service: Service, request: EngineRequest, parser: OutputParser, is_streamed: bool
    ) -> None:
        super().__init__(service, request, is_streamed)
        self.parser = parser
        # A block cannot be taken back, and clients run one with whatever they make of its input.
        parser.streams_calls = False
        self.blocks: list[tuple[Json, list[str]]] = []  # each as it was opened, and its text
        self._pings = count(1)
        self.ending: Json = {"stop_reason": None, "stop_sequence": None}

    def whole(self, events: list[Event]) -> Json:
        for event in events:
            list(self.frames(event))
        return self._message() | {"content": [_filled(*block) for block in self.blocks]}

    def opening(self) -> Iterator[Json]:
        """The cached tokens are not known yet. The usage in message_delta replaces this one."""
        yield {"type": "message_start", "message": self._message()}

    def sign_of_life(self) -> Iterator[Json]:
        """Claude Code's timer overlooks pings. An empty delta resets it, but is sent seldom, since
        some clients take any delta for the end."""
        yield {"type": "ping"}
        if next(self._pings) % PINGS_PER_DELTA == 0:
            yield {"type": "message_delta", "delta": self.ending, "usage": self._usage()}

    def frames(self, event: Event) -> Iterator[Json]:
        for piece in self.parser.read(event):
            yield from self._add(piece)
        if event.finish_reason:
            yield from self._close_block()
            self.ending = self._ending(event)

    def closing(self, error: RequestError | None) -> Iterator[Json]:
        if error:
            yield error_body(error)
        else:
            yield {"type": "message_delta", "delta": self.ending, "usage": self._usage()}
            yield {"type": "message_stop"}

    def _add(self, piece: Piece) -> Iterator[Json]:
        if piece.kind == "call":
            call_id = f"toolu_{uuid.uuid4().hex[:24]}"
            yield from self._open_block(type="tool_use", id=call_id, name=piece.text, input={})
            return
        kind, delta_type, key = FORMS[piece.kind]
        if not self.blocks or self.blocks[-1][0]["type"] != kind:
            # Clients send a thinking block back with its signature, which we do not need.
            signature = {"signature": ""} if kind == "thinking" else {}
            yield from self._open_block(type=kind, **{key: ""}, **signature)
        self.blocks[-1][1].append(piece.text)
        yield self._frame("delta", delta={"type": delta_type, key: piece.text})

    def _open_block(self, **block: Any) -> Iterator[Json]:
        yield from self._close_block()
        self.blocks.append((block, []))
        yield self._frame("start", content_block=block)

    def _close_block(self) -> Iterator[Json]:
        if self.blocks:
            yield self._frame("stop")

    def _frame(self, name: str, **fields: Any) -> Json:
        return {"type": f"content_block_{name}", "index": len(self.blocks) - 1, **fields}

    def _ending(self, last: Event) -> Json:
        matched = last.stop_reason if isinstance(last.stop_reason, str) else None
        reason = "stop_sequence" if matched else "end_turn"
        if last.finish_reason == "length":
            reason = "max_tokens"
        elif self.parser.has_whole_calls:
            reason, matched = "tool_use", None
        return {"stop_reason": reason, "stop_sequence": matched}

    def _message(self) -> Json:
        about = {"id": f"msg_{self.request_id}", "type": "message", "role": "assistant"}
        about["model"] = self.service.model_names[0]
        return {**about, "content": [], **self.ending, "usage": self._usage()}

    def _usage(self) -> Json:
        """Unlike OpenAI's, the count of input tokens leaves out the cached ones."""
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.completion_tokens,
        }


def _filled(block: Json, parts: list[str]) -> Json:
    if block["type"] != "tool_use":
        return block | {block["type"]: "".join(parts)}
    return block | {"input": json.loads("".join(parts))}
