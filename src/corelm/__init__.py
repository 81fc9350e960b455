"""A small, fast LLM inference server for CPUs.

The names below, the command line and the HTTP routes are the public interface.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from corelm.configs.errors import RequestError, StartError
from corelm.configs.sampling import SamplingParams
from corelm.configs.structured_outputs import StructuredOutputsParams

if TYPE_CHECKING:
    from corelm.server.engine.llm import LLM

__all__ = ["LLM", "RequestError", "SamplingParams", "StartError", "StructuredOutputsParams"]


def __getattr__(name: str) -> object:
    # LLM imports torch, which is slow, so it is loaded only when it is used.
    if name == "LLM":
        return import_module("corelm.server.engine.llm").LLM
    raise AttributeError(f"module 'corelm' has no attribute {name!r}")
