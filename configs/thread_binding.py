"""The binding of threads to CPUs that the environment asks for."""

import logging
import os
import re

from corelm.configs.errors import StartError
from corelm.configs.machine import cpu_list, usable_cpus

logger = logging.getLogger(__name__)

BIND = "VLLM_CPU_OMP_THREADS_BIND"
OPENMP_BINDINGS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


def forbids_pinning() -> bool:
    """Either by name, or because OpenMP binds the threads itself."""
    return _bind_setting() == "nobind" or any(map(os.environ.get, OPENMP_BINDINGS))


def listed_cpus() -> list[int]:
    """Those that VLLM_CPU_OMP_THREADS_BIND names, in its order, as far as we may use them."""
    text = _bind_setting()
    if text in ("", "auto", "all", "nobind"):
        return []
    if not re.fullmatch(r"(\d{1,4}(-\d{1,4})?(,|$))+", text):
        raise StartError(f"{BIND} must be auto, nobind, or cores as in 0-3,8")
    usable = usable_cpus()
    if not (cpus := [cpu for cpu in dict.fromkeys(cpu_list(text)) if cpu in usable]):
        logger.warning("Ignoring %s: cannot use cores %s.", BIND, text)
    return cpus


def _bind_setting() -> str:
    return os.environ.get(BIND, "").replace("|", ",").replace(" ", "").lower()
