"""Notices about what a client sends with every request."""

import logging
from functools import lru_cache

logger = logging.getLogger(__name__)


@lru_cache(256)
def log_once(notice: str) -> None:
    logger.info("%s", notice)
