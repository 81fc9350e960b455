"""From the fields of the settings to flags, and from a command line back to settings."""

import argparse
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, NoReturn, get_args, get_origin

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import StartError
from corelm.configs.flag_values import json_object
from corelm.server.cli import vllm_environment, vllm_flags

DEFAULT_MODEL = "Qwen/Qwen3-0.6B"
ONLY_FOR_SERVING = "served_model_name", "pooling_model"
# The syntax of a flag, by the type of its field.
SYNTAX: dict[type, dict[str, Any]] = {
    bool: {"action": argparse.BooleanOptionalAction},
    int: {"type": int, "metavar": "N"},
    float: {"type": float},
    Mapping: {"type": json_object, "metavar": "JSON"},
}


class Parser(argparse.ArgumentParser):
    """Keeps its `actions` by flag, because argparse has no public way to look one up."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self.actions: dict[str, argparse.Action] = {}
        super().__init__(*args, **options)

    def add_argument(self, *args: Any, **options: Any) -> argparse.Action:
        return self._keep(super().add_argument(*args, **options))

    def add_argument_group(self, *args: Any, **options: Any) -> Any:
        group: Any = super().add_argument_group(*args, **options)
        add = group.add_argument  # it does not go through the parser's
        group.add_argument = lambda *args, **options: self._keep(add(*args, **options))
        return group

    def _keep(self, action: argparse.Action) -> argparse.Action:
        self.actions |= dict.fromkeys(action.option_strings, action)
        return action

    def error(self, message: str) -> NoReturn:
        raise StartError(f"{message} (see {self.prog} --help)")

    def add_settings(self, title: str, settings_class: Any, without: Sequence[str] = ()) -> None:
        """Adds a flag for each field that was declared with `flag`. Unused flags parse as None."""
        group = self.add_argument_group(title)
        for field in fields(settings_class):
            if not field.metadata or field.name in without:
                continue
            kinds = [get_origin(kind) or kind for kind in (field.type, *get_args(field.type))]
            options = next((SYNTAX[k] for k in kinds if k in SYNTAX), {}) | dict(field.metadata)
            if type(field.default) in (int, str) and field.default != "":
                options["help"] = f"{options['help']}; default: {field.default}".removeprefix("; ")
            short = [options.pop("short")] if "short" in options else []
            group.add_argument(f"--{field.name.replace('_', '-')}", *short, **options)


def engine_parser(prog: str, description: str, serves: bool = False) -> Parser:
    parser = Parser(prog, "%(prog)s [MODEL] [flags]", description, allow_abbrev=False)
    about = f"hub name or folder; default: {DEFAULT_MODEL}"
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help=about)
    parser.add_argument("--model", help="the same, as a flag")
    about = "YAML with flags; a later file wins, and the command line wins over all"
    parser.add_argument("--config", action="append", metavar="FILE", help=about)
    parser.add_settings("engine", EngineConfig, without=[] if serves else ONLY_FOR_SERVING)
    return parser


def parse_flags(parser: Parser, argv: Sequence[str]) -> argparse.Namespace:
    argv = [re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), arg) for arg in argv]
    names = {word.partition("=")[0] for word in argv if word.startswith("-")}
    if names <= parser.actions.keys() - vllm_flags.NEED_REVIEW:
        flags = parser.parse_args(argv)
    else:
        flags = vllm_flags.parse_command_line(parser, parser.actions, argv)
    if flags.model_tag and flags.model and flags.model_tag != flags.model:
        parser.error(f"two models are named, {flags.model_tag} and {flags.model}: keep one")
    for name in ("served-model-name", "api-key", "pooling-model"):
        words = getattr(flags, name.replace("-", "_"), None) or ()
        if len(words) > 1 and not (flags.model_tag or flags.model):
            parser.error(f"--{name} takes every word after it: put the model first")
    if getattr(flags, "api_key", None) == []:  # how argparse reads --api-key=--
        parser.error("--api-key is empty: give a key, or leave it unset")
    if any(name.startswith(vllm_environment.PREFIXES) for name in os.environ):
        vllm_environment.read_environment(flags)
    return flags


def engine_config(flags: argparse.Namespace) -> EngineConfig:
    given = given_fields(EngineConfig, flags)
    given["model"] = flags.model_tag or flags.model or DEFAULT_MODEL
    return EngineConfig(**given)


def given_fields(settings_class: Any, flags: argparse.Namespace) -> dict[str, Any]:
    values = {field.name: getattr(flags, field.name, None) for field in fields(settings_class)}
    return {name: value for name, value in values.items() if value is not None}
