"""Runs before every route: gives the request an id, and checks its sender and the limits."""

import uuid
from contextlib import ExitStack, suppress

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corelm.configs.api import ApiConfig
from corelm.configs.errors import RequestError
from corelm.server.api.http.auth import tenant_of
from corelm.server.api.http.body_limits import read_body
from corelm.server.api.http.errors import ErrorResponse
from corelm.server.api.http.queue_limits import QueueLimits, Ticket

SLICE_BYTES = 64 << 10


class RequestMiddleware:
    def __init__(self, app: ASGIApp, settings: ApiConfig, queue_limits: QueueLimits) -> None:
        self.app, self.settings, self.queue_limits = app, settings, queue_limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        state = request.state
        state.given_id = request.headers.get("x-request-id")
        state.id = state.given_id or uuid.uuid4().hex
        scope["query_string"] = b""  # no route reads it, and a key in it would reach the log
        unread: list[Message] = []

        async def replayed() -> Message:
            return unread.pop() if unread else await receive()

        async def labelled(message: Message) -> None:
            if self.settings.enable_request_id_headers and message["type"] == "http.response.start":
                label = b"x-request-id", state.id.encode("latin-1")
                message = {**message, "headers": [*message["headers"], label]}
            if message["type"] == "http.response.body" and "ticket" in scope["state"]:
                await _send_body(send, message, state.ticket)
            else:
                await send(message)

        with ExitStack() as held, suppress(ClientDisconnect):
            try:
                state.tenant = tenant_of(request, self.settings)
                if request.method == "POST":
                    state.ticket = held.enter_context(self.queue_limits.ticket())
                    body = await read_body(request, state.ticket)
                    unread.append({"type": "http.request", "body": body})
                    # No route takes anything else, and `curl -d` calls its JSON a form.
                    MutableHeaders(scope=scope)["content-type"] = "application/json"
            except RequestError as error:
                return await ErrorResponse(error)(scope, receive, labelled)
            await self.app(scope, replayed, labelled)
        return None


async def _send_body(send: Send, message: Message, ticket: Ticket) -> None:
    """uvicorn buffers whatever it is given, and waits for the reader before it takes more."""
    body = message.get("body", b"")
    with ticket.holding(len(body)):
        for start in range(0, len(body), SLICE_BYTES):
            await send({**message, "body": body[start : start + SLICE_BYTES], "more_body": True})
        if not message.get("more_body"):
            await send({**message, "body": b""})
