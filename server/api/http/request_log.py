"""A line in the log for each request: its tokens and speed, or why it failed. A long prefill also
gets lines that tell its progress.

It learns of a request through its state, where a reply leaves `reply` and a refusal `error`.
"""

import asyncio
import logging
import time
from typing import Any
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corelm.configs.api import ApiConfig
from corelm.server.api.http.reply import Reply

logger = logging.getLogger("corelm.requests")

POLLING = ("/health", "/markdown")  # too frequent for the log, unless they fail
PROGRESS_SECONDS = 15
MOST_CHARACTERS = 300  # of a path or a reason


class RequestLog:
    def __init__(self, app: ASGIApp, settings: ApiConfig) -> None:
        self.app = app
        is_shown = settings.uvicorn_log_level in ("info", "debug", "trace")
        logger.setLevel("INFO" if is_shown and not settings.disable_uvicorn_access_log else "ERROR")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state, started, status = scope.setdefault("state", {}), time.monotonic(), "-"

        async def noted(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        progress = asyncio.ensure_future(_tell_progress(scope))
        try:
            await self.app(scope, receive, noted)
        finally:
            progress.cancel()
            if str(status) != "200" or not scope["path"].endswith(POLLING):
                logger.info("%s %s%s", _request_line(scope), status, _outcome(state, started))


async def _tell_progress(scope: Scope) -> None:
    before = 0
    while True:
        await asyncio.sleep(PROGRESS_SECONDS)
        if (reply := scope["state"].get("reply")) and not reply.first_event_time:
            done = reply.service.worker.engine.computed_tokens(reply.request)
            if done > before:  # of the thousands that may be waiting, none is worth a line
                line, total = _request_line(scope), reply.prompt_tokens
                logger.info("%s has read %d of %d prompt tokens", line, done, total)
            before = done


def _request_line(scope: Scope) -> str:
    """As uvicorn writes it."""
    client = ":".join(map(str, scope.get("client") or ()))
    path = quote(scope["path"][:MOST_CHARACTERS])
    return f'{client} - "{scope["method"]} {path} HTTP/{scope["http_version"]}"'


def _outcome(state: dict[str, Any], started: float) -> str:
    reply: Reply | None = state.get("reply")
    parts = [*_counts(reply, started)] if reply else []
    if error := state.get("error") or (reply and reply.error):
        parts.append(repr(str(error)[:MOST_CHARACTERS]))
    elif reply:
        parts.append(reply.finish_reason or "the client left")
    return f" {'; '.join(parts)}" if parts else ""


def _counts(reply: Reply, started: float) -> list[str]:
    if not (first := reply.first_event_time):
        return [f"{reply.prompt_tokens} tokens in, {time.monotonic() - started:.1f} s"]
    new, wait = reply.prompt_tokens - reply.cached_tokens, first - started
    parts = [f"{reply.prompt_tokens} tokens in, {reply.cached_tokens} cached, {wait:.1f} s"]
    parts[0] += f", {new / wait:.0f}/s"
    if made := reply.completion_tokens:
        seconds = reply.last_event_time - first
        parts.append(f"{made} out" + (f", {(made - 1) / seconds:.1f}/s" if seconds else ""))
    return parts
