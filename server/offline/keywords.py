"""vLLM's keywords for LLM, which get the same treatment as its flags."""

import argparse
import logging
import os
from dataclasses import fields
from typing import Any

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import StartError
from corelm.server.cli.flags import DEFAULT_MODEL, Parser
from corelm.server.cli.vllm_flags import (
    ASK_FOR_POOLING,
    IGNORED_FLAGS,
    LORA_FLAGS,
    REFUSED,
    RESTRICTED,
    SERVE_THE_ADAPTER,
)

logger = logging.getLogger(__name__)

OWN = {field.name for field in fields(EngineConfig)}
# vLLM takes these too. Like the refused flags, they are accepted only if they switch nothing on.
ALSO_REFUSED = """allowed_local_media_path allowed_media_domains mm_processor_kwargs
    profiler_config attention_config quantization_config structured_outputs_config
    enable_return_routed_experts return_sampling_mask spec_method spec_model spec_tokens""".split()  # noqa: SIM905


def engine_settings(model: str, keywords: dict[str, Any]) -> EngineConfig:
    """None means the default, as argparse gives it."""
    given = {name: value for name, value in keywords.items() if value is not None}
    if "dtype" in given:
        given["dtype"] = str(given["dtype"]).removeprefix("torch.")
    if isinstance(token := given.pop("hf_token", None), str):
        os.environ["HF_TOKEN"] = token
    if isinstance(mode := given.get("compilation_config"), int):
        given["compilation_config"] = {"mode": mode}
    for name in given.keys() - OWN:
        _review(name, value := given.pop(name))
        if name in ("runner", "convert", "task") and str(value).lower() in ASK_FOR_POOLING:
            given.setdefault("pooler_config", {})
    return EngineConfig(model=model, **given)


def _review(name: str, value: Any) -> None:
    flag = f"--{name.replace('_', '-')}"
    if reason := IGNORED_FLAGS.get(flag) or IGNORED_FLAGS.get(f"{flag}="):
        logger.info("Ignoring %s: %s.", name, reason)
    elif allowed := RESTRICTED.get(flag):
        if str(value).lower() not in allowed:
            raise StartError(f"{name}={value!r} is not implemented: use {' or '.join(allowed)}")
    elif flag not in REFUSED and name not in ALSO_REFUSED:
        raise TypeError(f"LLM has no keyword {name}: `corelm bench --help` lists them as flags")
    elif value:
        remedy = SERVE_THE_ADAPTER if flag in LORA_FLAGS else "leave it out"
        raise StartError(f"{name} is not implemented: {remedy}")


class EngineArgs:
    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Adds flags whose values LLM takes as keywords."""
        parser.add_argument("--model", default=DEFAULT_MODEL, help="hub name or folder")
        Parser.add_settings(parser, "engine", EngineConfig)  # type: ignore[arg-type]
        return parser
