"""Runs the engine on a thread of its own, for requests that come from an asyncio loop."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import RequestError
from corelm.model.prepared.cache import PreparedCache
from corelm.server.engine.group import AnyEngine, start_engine
from corelm.server.engine.request import EngineRequest, Event
from corelm.server.engine.thread_count import ThreadCountTuner

logger = logging.getLogger(__name__)

ENGINE_FAILED = "the engine has failed: see the server's log"
MOST_UNREAD = 1024  # tokens and alternatives that may wait for a reader before its request is held
MOST_UNSENT = 256  # events that may wait on the engine's thread, if no one needs them at once
STALLED_SECONDS = 0.005  # between steps that compute nothing


@dataclass
class Outbox:
    events: asyncio.Queue[Event] = field(default_factory=asyncio.Queue)
    is_held: bool = False


class EngineWorker:
    """Loading and all torch work happen on one thread, so that OpenMP starts only one pool."""

    def __init__(self, settings: EngineConfig, prepared: PreparedCache | None = None) -> None:
        self.settings, self._prepared = settings, prepared
        self.has_failed = False
        self._ended_because = ""
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._outboxes: dict[EngineRequest, Outbox] = {}  # changed only by the loop
        self._streamed: set[EngineRequest] = set()  # likewise
        self._unsent: list[Event] = []
        self._loop: asyncio.AbstractEventLoop
        loaded: Future[AnyEngine] = Future()
        self._thread = threading.Thread(target=self._run, args=[loaded], name="engine", daemon=True)
        self._thread.start()
        self.engine = loaded.result()

    async def generate(self, request: EngineRequest, is_streamed: bool) -> AsyncGenerator[Event]:
        """The events of a validated request. Closing the stream early aborts the request."""
        self._loop = asyncio.get_running_loop()
        outbox = self._outboxes[request] = Outbox()
        if is_streamed:
            self._streamed.add(request)
        unfinished = request.choices
        try:
            if self._ended_because:
                raise RequestError(self._ended_because, status=503)
            self._inbox.put(partial(self.engine.add, request))
            while unfinished:
                if outbox.is_held and outbox.events.empty():
                    self._hold(request, False)
                event = await outbox.events.get()
                if event.error:
                    raise event.error
                unfinished -= event.finish_reason is not None
                yield event
        finally:
            del self._outboxes[request]
            self._streamed.discard(request)
            if unfinished:
                self._inbox.put(partial(self.engine.abort, request))

    def end_all(self, reason: str, status: int) -> None:
        """Fails the open requests and refuses later ones. Call it from the event loop."""
        self._ended_because = reason
        for request, outbox in self._outboxes.items():
            outbox.events.put_nowait(Event(request, 0, error=RequestError(reason, status=status)))

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run(self, loaded: Future[AnyEngine]) -> None:
        try:
            may_pin = not self.settings.threads  # since only the tuner can unpin them
            engine = start_engine(self.settings, may_pin, self._prepared)
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(engine)
        try:
            thread_tuner = None if self.settings.threads else ThreadCountTuner(engine.team)
            while self._read_inbox(engine):
                if thread_tuner:
                    thread_tuner.adjust()
                self._send(engine.step())
                if not engine.step_tokens:
                    time.sleep(STALLED_SECONDS)
        except BaseException:
            logger.exception("The engine has failed.")
            self.has_failed = True
            self._post(partial(self.end_all, ENGINE_FAILED, 500))

    def _read_inbox(self, engine: AnyEngine) -> bool:
        """Sleeps while there is nothing to do. False means stop."""
        while engine.is_idle or not self._inbox.empty():
            if (command := self._inbox.get()) is None:
                return False
            command()
        return True

    def _send(self, events: list[Event]) -> None:
        """Waking the loop takes a core from the step, so it is done only if someone is waiting."""
        self._unsent += events
        is_awaited = any(e.finish_reason or e.request in self._streamed for e in events)
        if is_awaited or len(self._unsent) > MOST_UNSENT:
            self._post(partial(self._deliver, self._unsent))
            self._unsent = []

    def _post(self, callback: Callable[[], None]) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(callback)

    def _deliver(self, events: list[Event]) -> None:
        for request in {event.request for event in events} & self._outboxes.keys():
            outbox = self._outboxes[request]
            unread = outbox.events.qsize() * (1 + (request.params.logprobs or 0))
            if unread > MOST_UNREAD and not outbox.is_held:
                self._hold(request, True)
        for event in events:
            if event.request in self._outboxes:
                self._outboxes[event.request].events.put_nowait(event)

    def _hold(self, request: EngineRequest, is_held: bool) -> None:
        self._outboxes[request].is_held = is_held
        self._inbox.put(partial(self.engine.hold, request, is_held))
