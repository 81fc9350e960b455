"""Sends a streamed reply as server-sent events."""

import asyncio
import json
import math
import time
from collections.abc import Callable, Iterable

from starlette.types import Send

from corelm.server.schema import Json

MOST_SILENT_SECONDS = 10
MEDIA_TYPE = "text/event-stream; charset=utf-8"
HEADERS = [(b"content-type", MEDIA_TYPE.encode()), (b"cache-control", b"no-cache")]


class EventStream:
    """With `names_events`, each event is named by its type. Without, the stream ends in [DONE]."""

    def __init__(self, send: Send, names_events: bool) -> None:
        self._send = send
        self._names_events = names_events
        self._turn = asyncio.Lock()
        self._silent_since = math.inf  # not before it starts, during a write, or after its end

    async def start(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": HEADERS})
        self._silent_since = time.monotonic()

    async def write(self, frames: Iterable[Json]) -> None:
        if text := self._encode(frames):
            await self._send_text(text)

    async def end(self) -> None:
        await self._send_text("" if self._names_events else "data: [DONE]\n\n", is_last=True)

    async def keep_alive(self, sign_of_life: Callable[[], Iterable[Json]]) -> None:
        """Never returns. Some clients count only events, so a comment is just the last resort."""
        while True:
            await asyncio.sleep(MOST_SILENT_SECONDS / 2)
            if time.monotonic() - self._silent_since >= MOST_SILENT_SECONDS / 2:
                await self._send_text(self._encode(sign_of_life()) or ": waiting\n\n")

    def _encode(self, frames: Iterable[Json]) -> str:
        return "".join(encode_event(frame, self._names_events) for frame in frames)

    async def _send_text(self, text: str, is_last: bool = False) -> None:
        async with self._turn:
            self._silent_since = math.inf
            message = {
                "type": "http.response.body",
                "body": text.encode(),
                "more_body": not is_last,
            }
            await self._send(message)
            self._silent_since = math.inf if is_last else time.monotonic()


def encode_event(frame: Json, is_named: bool) -> str:
    name = f"event: {frame['type']}\n" if is_named else ""
    return f"{name}data: {json.dumps(frame, separators=(',', ':'))}\n\n"
