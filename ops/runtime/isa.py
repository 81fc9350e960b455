"""The choice among the instruction sets that this CPU can run and that are built."""

import logging
from importlib.util import find_spec

import torch

from corelm.configs.errors import StartError
from corelm.ops.runtime.amx import request_amx
from corelm.ops.runtime.levels import LEVEL_BELOW, supported_levels

logger = logging.getLogger(__name__)


def is_built(level: str) -> bool:
    return find_spec(f"corelm._kernels_{level}") is not None


FALLBACKS = {level: lower for level, lower in LEVEL_BELOW.items() if is_built(lower)}


def available_levels() -> list[str]:
    """Those that this process may run, built or not, fastest last."""
    levels = supported_levels(torch.cpu.get_capabilities())
    return [level for level in levels if level != "amx" or request_amx()]


def choose_level(requested: str) -> str:
    available = available_levels()
    wanted = available[-1] if requested == "auto" else requested
    if wanted not in available:
        raise StartError(f"this CPU cannot run --isa {requested}: use auto, {', '.join(available)}")
    if is_built(wanted):
        return wanted
    advice = f"run `make install LEVELS={wanted}` in corelm's source folder"
    built = [level for level in available if is_built(level)]
    if requested != "auto" or not built:
        raise StartError(f"the {wanted} kernels are not built: {advice}")
    logger.warning("The %s kernels serve. For this CPU's fastest, %s.", built[-1], advice)
    return built[-1]
