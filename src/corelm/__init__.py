"""A small, fast LLM inference server for CPUs.

The names below, the command line and the HTTP routes are the public interface.
"""

from argparse import ArgumentParser as FlexibleArgumentParser  # vLLM's examples import this name
from importlib import import_module
from typing import TYPE_CHECKING

from corelm.configs.errors import RequestError, StartError
from corelm.configs.pooling import PoolingParams
from corelm.configs.sampling import SamplingParams
from corelm.configs.structured_outputs import StructuredOutputsParams

if TYPE_CHECKING:
    from corelm.server.offline.keywords import EngineArgs
    from corelm.server.offline.llm import LLM
    from corelm.server.offline.outputs import CompletionOutput, RequestOutput

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineArgs",
    "FlexibleArgumentParser",
    "PoolingParams",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StartError",
    "StructuredOutputsParams",
]

# These import torch, which is slow, so they are loaded only when they are used.
_MODULES = {
    "LLM": "llm",
    "EngineArgs": "keywords",
    "CompletionOutput": "outputs",
    "RequestOutput": "outputs",
}


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return getattr(import_module(f"corelm.server.offline.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'corelm' has no attribute {name!r}")
