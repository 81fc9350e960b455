"""An HTTP connection that drops a client who stops sending, or stops reading."""

import asyncio

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

PATIENCE = 30.0  # seconds; a client is dropped after one to two times this


class Connection(H11Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(high=1)  # a write is over once the system has all of it
        self._body_bytes = self._writes = 0
        self._watch(None)

    def data_received(self, data: bytes) -> None:
        # Only a body counts as progress, so a trickle of headers cannot hold a connection open.
        self._body_bytes += len(data) if self.conn.their_state is h11.SEND_BODY else 0
        super().data_received(data)

    def resume_writing(self) -> None:
        self._writes += 1
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def _watch(self, before: object) -> None:
        """Closes a connection that has stalled since the last look, which aborts its request."""
        unsent, theirs = self.transport.get_write_buffer_size(), self.conn.their_state
        awaits_input = theirs in (h11.IDLE, h11.SEND_BODY) and not self.timeout_keep_alive_task
        progress = self.cycle, theirs, unsent, self._body_bytes, self._writes
        awaited = progress if awaits_input or unsent else None
        if awaited and awaited == before:
            self.transport.abort()
        else:
            self._next_look = self.loop.call_later(PATIENCE, self._watch, awaited)
