"""The engine's flags, spelled as vLLM spells them, from the command line or a YAML file."""

import argparse
import json
import re
from collections.abc import Sequence
from dataclasses import fields
from decimal import Decimal
from pathlib import Path
from typing import Any, NoReturn

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import StartError
from corelm.server.cli import vllm_flags
from corelm.server.cli.config_file import config_file_words
from corelm.server.cli.vllm_environment import read_environment

DEFAULT_MODEL = "Qwen/Qwen3-0.6B"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartError(f"{message} (see {self.prog} --help)")


def engine_parser(prog: str, description: str) -> Parser:
    parser = Parser(prog, "%(prog)s [MODEL] [flags]", description, allow_abbrev=False)
    add = parser.add_argument
    add(
        "model_tag",
        nargs="?",
        metavar="MODEL",
        help=f"hub name or folder; default: {DEFAULT_MODEL}",
    )
    add("--model", help="the same, as a flag")
    add("--config", metavar="FILE", help="YAML with more flags; the command line wins")

    add = parser.add_argument_group("engine").add_argument
    switch = argparse.BooleanOptionalAction
    add("--revision", help="a hub branch, tag or commit")
    add("--tokenizer", metavar="NAME", help="default: the model's")
    add("--download-dir", metavar="FOLDER", help="default: the Hugging Face cache")
    add("--hf-overrides", type=json_object, metavar="JSON", help="laid over config.json")
    add(
        "--generation-config", help="sampling defaults: auto (the model's), vllm (none) or a folder"
    )
    add("--override-generation-config", type=json_object, metavar="JSON", help="laid over those")
    add("--max-logprobs", type=int, metavar="N", help="default: 20; -1 for no limit")
    add("--dtype", help="auto (keeps the weights exact), bfloat16 or float32")
    add("--quantization", "-q", type=_or_none, help="int8 or int4, made while loading")
    add("--kv-cache-dtype", type=str.lower, help="auto (as --dtype), bfloat16 or int8")
    add(
        "--speculative-config",
        type=json_object,
        metavar="JSON",
        help='prompt lookup, as {"method": "ngram", "num_speculative_tokens": 5}',
    )
    add("--enforce-eager", action=switch, help="run our C++ ops, without torch.compile")
    add(
        "--compilation-config",
        "-cc",
        type=json_object,
        metavar="JSON",
        help='which ops run in C++, as {"custom_ops": ["none", "+rms_norm"]}',
    )
    add("--isa", help="force the kernels: portable, avx2, avx512, avx512_vnni or avx512_bf16")
    add("--threads", type=int, metavar="N", help="default: the physical cores that we may use")
    add("--max-model-len", type=length, metavar="N", help="default: the model's, or what fits")
    add("--max-num-seqs", type=int, metavar="N", help=f"default: {EngineConfig.max_num_seqs}")
    add(
        "--max-num-batched-tokens",
        type=size,
        metavar="N",
        help="the most tokens in a step; default: 192 a thread, up to 2048",
    )
    add("--kv-cache-memory-bytes", type=size, metavar="N", help="default: half the free memory")
    add("--enable-prefix-caching", action=switch, help="default: on")
    add("--seed", type=int, metavar="N", help="for requests that bring none; default: 0")
    vllm_flags.add_flags(parser)
    return parser


def parse_flags(parser: Parser, argv: Sequence[str]) -> argparse.Namespace:
    argv = [re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), arg) for arg in argv]
    argv = vllm_flags.merge_dotted_flags(argv)
    flags = parser.parse_args(argv)
    if flags.model_tag and flags.model and flags.model_tag != flags.model:
        parser.error(f"two models are named, {flags.model_tag} and {flags.model}: keep one")
    if flags.config:
        try:
            from_file = parser.parse_args(
                config_file_words(Path(flags.config).expanduser(), parser)
            )
        except StartError as error:
            raise StartError(f"{flags.config}: {error}") from error
        flags = parser.parse_args(argv, namespace=from_file)
    for name in ("served_model_name", "api_key"):
        if not (flags.model_tag or flags.model) and len(getattr(flags, name, None) or ()) > 1:
            parser.error(
                f"--{name.replace('_', '-')} takes every word after it: put the model first"
            )
    vllm_flags.review_flags(flags)
    read_environment(flags)
    return flags


def engine_config(flags: argparse.Namespace) -> EngineConfig:
    given = given_fields(EngineConfig, flags)
    given["model"] = flags.model_tag or flags.model or DEFAULT_MODEL
    return EngineConfig(**given)


def given_fields(settings_class: Any, flags: argparse.Namespace) -> dict[str, Any]:
    values = {field.name: getattr(flags, field.name, None) for field in fields(settings_class)}
    return {name: value for name, value in values.items() if value is not None}


def size(text: str) -> int:
    """4k is 4000 and 4K is 4096; m, g and t likewise."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT]?)", text.strip())
    if match:
        number, unit = match.groups()
        value = Decimal(number) * (1000 if unit.islower() else 1024) ** " kmgt".find(unit.lower())
        if value == int(value):
            return int(value)
    raise argparse.ArgumentTypeError(f"write {text!r} as a whole number, such as 4096, 4K or 1.5k")


def length(text: str) -> int | None:
    return None if text.lower() in ("auto", "-1") else size(text)


def _or_none(text: str) -> str | None:
    return None if text.lower() == "none" else text.lower()


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("expected a JSON object")
    return value
