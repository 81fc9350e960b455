"""Sends a request's events as a whole reply or as a stream, whatever the route's format."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing
from dataclasses import replace
from typing import ClassVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from corelm.configs.errors import RequestError
from corelm.server.api.http.errors import ErrorResponse
from corelm.server.api.http.event_stream import EventStream
from corelm.server.api.http.json_response import json_response
from corelm.server.api.http.queue_limits import Ticket
from corelm.server.api.http.reply_memory import EVENT_BYTES, UNREAD_BYTES, waiting_bytes
from corelm.server.api.http.scores_memory import ScoresMemory
from corelm.server.api.http.service import Service
from corelm.server.engine.request import EngineRequest, Event
from corelm.server.schema import Json


class Reply(Response):
    """Generates while it is being sent, and aborts as soon as the client leaves.

    An API gives the format: `whole`, and for a stream `opening`, `frames` and `closing`.
    """

    names_events: ClassVar[bool] = False  # see EventStream

    def __init__(self, service: Service, request: EngineRequest, is_streamed: bool) -> None:
        super().__init__()
        self.service = service
        self.request = request
        self.is_streamed = is_streamed
        self.created = int(time.time())
        self.request_id = ""  # the client's own, or a random one
        self.prompt_tokens = sum(map(len, request.prompts))
        self.completion_tokens = 0
        self._cached_tokens: dict[int, int] = {}
        self.first_event_time = self.last_event_time = 0.0
        self.finish_reason: str | None = None
        self.error: RequestError | None = None

    @property
    def cached_tokens(self) -> int:
        return sum(self._cached_tokens.values())

    def whole(self, events: list[Event]) -> Json:
        raise NotImplementedError

    def whole_response(self, events: list[Event]) -> Response:
        return json_response(self.whole(events))

    def opening(self) -> Iterable[Json]:
        return ()

    def sign_of_life(self) -> Iterable[Json]:
        return ()

    def frames(self, event: Event) -> Iterable[Json]:
        raise NotImplementedError

    def closing(self, error: RequestError | None) -> Iterable[Json]:
        raise NotImplementedError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def respond() -> None:
            await (await self._whole(ticket))(scope, receive, send)

        if tenant := scope["state"]["tenant"]:  # a hit would tell one what another has sent
            salt = tenant + (self.request.cache_salt or "")
            self.request = replace(self.request, cache_salt=salt)
        ticket: Ticket = scope["state"]["ticket"]
        ticket.charge(waiting_bytes(self.request))
        self.request_id = scope["state"].get("given_id") or self.request_id or scope["state"]["id"]
        scope["state"]["reply"] = self
        if not self.is_streamed:
            return await _first_of(respond(), client_leaves())
        stream = EventStream(send, self.names_events)
        jobs = self._stream(stream, ticket), stream.keep_alive(self.sign_of_life), client_leaves()
        return await _first_of(*jobs)

    async def _generate(self, use: Callable[[Event], Awaitable[None]]) -> RequestError | None:
        try:
            events = self.service.worker.generate(self.request, self.is_streamed)
            async with aclosing(events):
                async for event in events:
                    self.completion_tokens += len(event.token_ids)
                    if event.choice % self.request.params.n == 0:
                        self._cached_tokens[event.choice] = event.cached_tokens
                    self.first_event_time = self.first_event_time or event.time
                    self.last_event_time, self.finish_reason = event.time, event.finish_reason
                    await use(event)
        except RequestError as error:
            self.error = error
        return self.error

    async def _whole(self, ticket: Ticket) -> Response:
        events: list[Event] = []
        scores = None
        if self.request.params.logprobs is not None:
            scores = ScoresMemory(ticket, self.request, self.service.validator.max_len)
            self.request = scores.request
            await scores.start()

        async def keep(event: Event) -> None:
            ticket.count(EVENT_BYTES)
            if scores:
                await scores.add(event)
            events.append(event)

        if error := await self._generate(keep):
            return ErrorResponse(error)
        return await asyncio.to_thread(self.whole_response, events)

    async def _stream(self, stream: EventStream, ticket: Ticket) -> None:
        async def write(event: Event) -> None:
            with ticket.holding(UNREAD_BYTES):  # others see this only if the write has to wait
                await stream.write(self.frames(event))

        await stream.start()
        await stream.write(self.opening())
        error = await self._generate(write)
        await stream.write(self.closing(error))
        await stream.end()


async def _first_of(*jobs: Awaitable[None]) -> None:
    """Runs the jobs until one ends, and cancels the others."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
