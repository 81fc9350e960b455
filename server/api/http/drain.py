"""Lets open requests end, once the server refuses new ones."""

import logging
import time

from corelm.server.api.http.service import Service

logger = logging.getLogger(__name__)

NOTICE_SECONDS = 1.0  # /health fails for at least this long before the port closes


class Drain:
    def __init__(self, service: Service) -> None:
        self._service, self._started = service, time.monotonic()
        grace = service.settings.shutdown_timeout
        logger.info("Stopping. Open requests get %g s; Ctrl-C again ends them.", grace)

    def is_over(self) -> bool:
        """Requests that outlast --shutdown-timeout get an error."""
        queue_limits, waited = self._service.queue_limits, time.monotonic() - self._started
        if waited >= self._service.settings.shutdown_timeout:
            self._service.worker.end_all(queue_limits.closed_because, 503)
            return True
        return waited >= NOTICE_SECONDS and not queue_limits.requests
