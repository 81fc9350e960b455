"""Runs the engine on a thread of its own, for requests that come from an asyncio loop."""

import asyncio
import logging
import queue
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from functools import partial

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import RequestError
from corelm.server.engine.engine import Engine
from corelm.server.engine.request import EngineRequest, Event
from corelm.server.engine.thread_count import ThreadCountTuner

logger = logging.getLogger(__name__)

ENGINE_FAILED = "the engine has failed: see the server's log"


class EngineWorker:
    """Loading and all torch work happen on one thread, so that OpenMP starts only one pool."""

    def __init__(self, settings: EngineConfig) -> None:
        self.settings = settings
        self.has_failed = False
        self._ended_because = ""
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._outboxes: dict[EngineRequest, asyncio.Queue[Event]] = {}  # touched only by the loop
        self._loop: asyncio.AbstractEventLoop
        loaded: Future[Engine] = Future()
        self._thread = threading.Thread(target=self._run, args=[loaded], name="engine", daemon=True)
        self._thread.start()
        self.engine = loaded.result()

    async def generate(self, request: EngineRequest) -> AsyncGenerator[Event]:
        """The events of a validated request. Closing the stream early aborts the request."""
        self._loop = asyncio.get_running_loop()
        outbox = self._outboxes[request] = asyncio.Queue()
        unfinished = request.choices
        try:
            if self._ended_because:
                raise RequestError(self._ended_because, status=503)
            self._inbox.put(partial(self.engine.add, request))
            while unfinished:
                event = await outbox.get()
                if event.error:
                    raise event.error
                unfinished -= event.finish_reason is not None
                yield event
        finally:
            del self._outboxes[request]
            if unfinished:
                self._inbox.put(partial(self.engine.abort, request))

    def end_all(self, reason: str, status: int) -> None:
        """Fails the open requests and refuses later ones. Call it from the event loop."""
        self._ended_because = reason
        for request, outbox in self._outboxes.items():
            outbox.put_nowait(Event(request, 0, error=RequestError(reason, status=status)))

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run(self, loaded: Future[Engine]) -> None:
        try:
            engine = Engine(self.settings)
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(engine)
        try:
            thread_tuner = None if self.settings.threads else ThreadCountTuner(engine.threads)
            while self._read_inbox(engine):
                if thread_tuner:
                    thread_tuner.adjust()
                if events := engine.step():
                    self._post(partial(self._deliver, events))
        except BaseException:
            logger.exception("The engine has failed.")
            self.has_failed = True
            self._post(partial(self.end_all, ENGINE_FAILED, 500))

    def _read_inbox(self, engine: Engine) -> bool:
        """Sleeps while there is nothing to do. False means stop."""
        while engine.is_idle or not self._inbox.empty():
            if (command := self._inbox.get()) is None:
                return False
            command()
        return True

    def _post(self, callback: Callable[[], None]) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(callback)

    def _deliver(self, events: list[Event]) -> None:
        for event in events:
            if outbox := self._outboxes.get(event.request):
                outbox.put_nowait(event)
