"""Applies vLLM's environment variables to the flags. One that has no effect here is logged."""

import argparse
import logging
import os

from corelm.configs.errors import StartError
from corelm.configs.machine import Machine
from corelm.configs.thread_binding import listed_cpus

logger = logging.getLogger(__name__)

PREFIXES = ("VLLM_", "OMP_NUM_THREADS")  # of the variables that this file reads
KNOWN_VARIABLES = (
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
    "VLLM_API_KEY",
    "VLLM_CPU_KVCACHE_SPACE",
    "VLLM_CPU_NUM_OF_RESERVED_CPU",
    "VLLM_CPU_OMP_THREADS_BIND",
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE",
    "VLLM_LOGGING_LEVEL",
    "VLLM_SKIP_MODEL_NAME_VALIDATION",
)


def read_environment(flags: argparse.Namespace) -> None:
    """Must run before torch starts its threads."""
    for name in sorted(os.environ):
        if name.startswith("VLLM_") and name not in KNOWN_VARIABLES:
            logger.info("Ignoring %s: it has no meaning here.", name)
    level = getattr(flags, "log_level", None) or os.environ.get("VLLM_LOGGING_LEVEL", "")
    level = level.upper() or "INFO"
    if level not in logging.getLevelNamesMapping():
        raise StartError("VLLM_LOGGING_LEVEL must be DEBUG, INFO, WARNING or ERROR")
    logging.getLogger("corelm").setLevel(level)
    if gibibytes := _whole_number("VLLM_CPU_KVCACHE_SPACE"):
        flags.kv_cache_memory_bytes = gibibytes << 30
    threads = _bind_cores() or _whole_number("OMP_NUM_THREADS")
    if not threads and (reserved := _whole_number("VLLM_CPU_NUM_OF_RESERVED_CPU")):
        threads = max(1, Machine().threads() - reserved)
    if flags.threads is None:
        flags.threads = threads or None
    if not getattr(flags, "api_key", None) and (key := os.environ.get("VLLM_API_KEY")) is not None:
        flags.api_key = [key]
    flags.keep_alive_seconds = _whole_number("VLLM_HTTP_TIMEOUT_KEEP_ALIVE")
    skips = os.environ.get("VLLM_SKIP_MODEL_NAME_VALIDATION", "").lower() in ("1", "true")
    flags.skip_model_name_validation = skips


def _bind_cores() -> int:
    """Keeps the process on the cores listed, and returns how many it got."""
    try:
        if cpus := listed_cpus():
            os.sched_setaffinity(0, cpus)
    except OSError as error:
        logger.warning("Ignoring VLLM_CPU_OMP_THREADS_BIND: %s.", error)
        return 0
    return len(cpus)


def _whole_number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise StartError(f"{name} must be a whole number, not {text!r}")
    return int(text) if text else None
