"""Runs the app under uvicorn."""

import logging
import os
import signal
import socket
from types import FrameType

import uvicorn

from corelm.server.api.app import create_app
from corelm.server.api.http.drain import Drain
from corelm.server.api.http.request_log import RequestLog
from corelm.server.api.http.service import Service
from corelm.server.api.http.transport.connection import Connection
from corelm.server.api.http.transport.listener import listen
from corelm.server.api.http.transport.tls import tls_options
from corelm.server.engine.worker import ENGINE_FAILED

logger = logging.getLogger(__name__)

MAX_HEADER_BYTES = 64 << 10
FLUSH_SECONDS = 2  # the time for sending errors to the requests that the shutdown cuts off


class Server(uvicorn.Server):
    """After a signal or the engine's failure, it refuses new work and lets open requests end."""

    def __init__(self, service: Service) -> None:
        settings = service.settings
        config = uvicorn.Config(
            RequestLog(create_app(service), settings),
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
            backlog=max(2048, min(settings.max_num_queued_reqs, 1 << 16)),
            timeout_keep_alive=settings.keep_alive_seconds,
            timeout_graceful_shutdown=FLUSH_SECONDS,
            **tls_options(settings),
        )
        super().__init__(config)
        self.service = service
        self._drain: Drain | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.service.queue_limits.closed_because and sig == signal.SIGINT:
            os._exit(130)
        self.service.queue_limits.closed_because = "the server is stopping: retry on another"

    async def on_tick(self, counter: int) -> bool:
        queue_limits = self.service.queue_limits
        if self.service.worker.has_failed:
            queue_limits.closed_because = ENGINE_FAILED
        if not queue_limits.closed_because:
            return await super().on_tick(counter)
        self._drain = self._drain or Drain(self.service)
        return self._drain.is_over() or self.should_exit


def run_server(service: Service, listener: socket.socket) -> None:
    """Returns after a signal, or when the engine has failed."""
    server = Server(service)
    address = listen(listener, server.config.backlog, bool(service.settings.ssl_certfile))
    logger.info("Serving %s at %s", service.model_names[0], address)
    server.run([listener])
