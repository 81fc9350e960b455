"""Turns the keys and values of a --config file into command-line words."""

import argparse
import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from corelm.configs.errors import StartError

MAX_CONFIG_BYTES = 1 << 20
# An empty value usually means the default. For these flags, that would leave the server open.
SECURITY_FLAGS = ("api-key", "ssl-")

Actions = Mapping[str, argparse.Action]  # a parser's, by flag


def config_file_words(path: Path, actions: Actions, prog: str) -> list[str]:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise StartError(f"a config file is at most {MAX_CONFIG_BYTES} bytes")
        text = path.read_bytes()
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)):
            raise StartError("aliases can grow without limit: write each value out")
        document = yaml.compose(text, yaml.SafeLoader)
        if document is None:
            return []
        if not isinstance(document, yaml.MappingNode):
            raise StartError("expected lines of `flag: value`")
        names = [_flag_name(key) for key, _ in document.value]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise StartError(f"{repeated[0]} is set twice: keep one")
        if "config" in names:
            raise StartError("a config file cannot name another")
        words = []
        for name, (_, node) in zip(names, document.value, strict=True):
            if f"--{name}" not in actions:
                raise StartError(f"there is no flag {name} (see {prog} --help)")
            words += _words(name, node, actions[f"--{name}"])
        return words
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise StartError(" ".join(str(error).split())) from error


def _flag_name(key: yaml.Node) -> str:
    return re.sub(r"[_ ]", "-", str(key.value).strip().lower()).removeprefix("--")


def _words(name: str, node: yaml.Node, action: argparse.Action) -> list[str]:
    """Single values stay as typed: YAML would read the revision 0123 as the number 83."""
    value = yaml.SafeLoader("").construct_document(node)
    if name.startswith(SECURITY_FLAGS) and _is_empty(value):
        raise StartError(f"{name} is empty: give it a value, or remove the line")
    if value is None:
        return []
    if action.nargs == 0:
        return _switch(name, value, has_opposite=isinstance(action, argparse.BooleanOptionalAction))
    if isinstance(node, yaml.ScalarNode):
        return [f"--{name}={node.value}"]
    if action.nargs and isinstance(node, yaml.SequenceNode):
        return [f"--{name}", *map(_word, node.value, value)]
    return [f"--{name}={json.dumps(value, default=str)}"]


def _word(node: yaml.Node, value: Any) -> str:
    return str(node.value) if isinstance(node, yaml.ScalarNode) else json.dumps(value, default=str)


def _is_empty(value: Any) -> bool:
    if isinstance(value, list):
        return not value or any(map(_is_empty, value))
    return value in (None, "", {})


def _switch(name: str, value: Any, has_opposite: bool) -> list[str]:
    if str(value).lower() == "true":
        return [f"--{name}"]
    if str(value).lower() != "false":
        raise StartError(f"{name} takes true or false, not {value!r}")
    opposite = name.removeprefix("no-") if name.startswith("no-") else f"no-{name}"
    return [f"--{opposite}"] if has_opposite else []
