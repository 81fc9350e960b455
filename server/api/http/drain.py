"""Lets open requests end, once the server refuses new ones."""

import logging
import time

from corelm.server.api.http.service import Service

logger = logging.getLogger(__name__)

NOTICE_SECONDS = 1.0  # /health fails for at least this long before the port closes


class Drain:
    def __init__(self, service: Service) -> None:
        self._service, self._started = service, 0.0

    def is_over(self) -> bool:
        """The first call starts --shutdown-timeout. Requests that outlast it get an error."""
        queue_limits, grace = self._service.queue_limits, self._service.settings.shutdown_timeout
        if not self._started:
            self._started = time.monotonic()
            logger.info("Stopping. Open requests get %g s; Ctrl-C again ends them.", grace)
        waited = time.monotonic() - self._started
        if waited >= grace:
            self._service.worker.end_all(queue_limits.closed_because, 503)
            return True
        return waited >= NOTICE_SECONDS and not queue_limits.requests
