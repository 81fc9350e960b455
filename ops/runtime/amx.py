"""Asks Linux for AMX. Without its permission, the first tile instruction would end the process."""

import ctypes
import logging

logger = logging.getLogger(__name__)

ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA = 158, 0x1023, 18  # Linux's numbers on x86-64


def request_amx() -> bool:
    numbers = map(ctypes.c_long, (ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA))
    if is_refused := ctypes.CDLL(None).syscall(*numbers):
        logger.warning("The system does not let this process use AMX, so it runs without.")
    return not is_refused
