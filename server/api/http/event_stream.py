"""Sends a streamed reply as server-sent events."""

import json
from collections.abc import Iterable

from starlette.types import Send

from corelm.server.schema import Json

MEDIA_TYPE = "text/event-stream; charset=utf-8"
HEADERS = [(b"content-type", MEDIA_TYPE.encode()), (b"cache-control", b"no-cache")]


class EventStream:
    """With `names_events`, each event is named by its type. Without, the stream ends in [DONE]."""

    def __init__(self, send: Send, names_events: bool) -> None:
        self._send = send
        self._names_events = names_events

    async def start(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": HEADERS})

    async def write(self, frames: Iterable[Json]) -> None:
        if body := "".join(encode_event(frame, self._names_events) for frame in frames).encode():
            await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def end(self) -> None:
        body = b"" if self._names_events else b"data: [DONE]\n\n"
        await self._send({"type": "http.response.body", "body": body})


def encode_event(frame: Json, is_named: bool) -> str:
    name = f"event: {frame['type']}\n" if is_named else ""
    return f"{name}data: {json.dumps(frame, separators=(',', ':'))}\n\n"
