"""A function's parameters one by one, for the grammar of a call that is not a JSON object."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from corelm.configs.errors import RequestError
from corelm.server.schema import Json
from corelm.server.text.grammar import Grammar
from corelm.server.text.json_schema import enforceable
from corelm.server.text.schema_options import Option, OptionReader, UnreadableSchemaError

OBJECT_RULES = {"properties", "required", "additionalProperties"}
NOT_IN_NAMES = " \t\r\n(){}[]<>,=\"'`"
BARE_NAME = re.compile(f"[^{re.escape(NOT_IN_NAMES)}]+")  # one that needs no quotes


class Parameter(NamedTuple):
    name: str
    options: list[Option]
    schema: Json  # which stands alone
    is_required: bool


@contextmanager
def reading_schema() -> Iterator[None]:
    try:
        yield
    except (UnreadableSchemaError, RecursionError, TypeError) as error:
        raise RequestError(f"a function's schema cannot be enforced: {error}", "tools") from error


def check_names(*names: str, pattern: re.Pattern[str] = BARE_NAME) -> None:
    for name in names:
        if not pattern.fullmatch(name):
            raise RequestError(
                f"the name {name[:50]!r} cannot be enforced in this model's calls: "
                "use letters, digits and underscores",
                "tools",
            )


@reading_schema()
def plain_parameters(function: Json) -> list[Parameter]:
    """Those that can have a value. Raises RequestError if the schema says more than such a list."""
    root, is_proven, _ = enforceable(function.get("parameters") or {}, "tools")
    if not is_proven:
        raise UnreadableSchemaError("a $ref is not of the form #/$defs/Name")
    reader = OptionReader(root)
    objects = [option for option in reader.options(root) if option.kind == "object"]
    if not objects:
        raise RequestError("a function's parameters need the type object", "tools")
    own, *others = objects
    if not is_well_formed(own):
        raise RequestError("a schema's properties are an object, and required a list", "tools")
    unmet = ["anyOf"] * bool(others) + ["enum"] * bool(own.choices)
    if unmet := unmet + sorted(own.rules - OBJECT_RULES):
        raise RequestError(
            f"{unmet[0]!r} cannot be enforced in this model's calls, which are not JSON: "
            "give the function a plain list of properties",
            "tools",
        )
    parameters = []
    for name in own.properties | own.required:
        stated = [part for part in own.schemas_of(name) if part is not True]
        if options := reader.options(*stated):
            schema = standing_alone(stated, root)
            parameters.append(Parameter(name, options, schema, name in own.required))
        elif name in own.required:
            raise RequestError(
                f"no value fits the parameter {name[:50]!r}: mend its schema", "tools"
            )
    return parameters


def is_well_formed(option: Option) -> bool:
    return all(
        isinstance(part.get("properties", {}), dict) and isinstance(part.get("required", []), list)
        for part in option.parts
    )


def standing_alone(schemas: Sequence[Any], root: Json) -> Json:
    """References count from the root, which has to come along."""
    text = json.dumps({"allOf": schemas})
    if '"$ref": "#' in text:
        root = {key: value for key, value in root.items() if key != "$id"}
        text = json.dumps({"allOf": schemas, "$defs": {"root": root}})
    return json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))


def members_rule(grammar: Grammar, members: Sequence[tuple[str, bool]], comma: str) -> str:
    """Rules in their order, with `comma` between them. Each comes with whether it is required."""
    first = later = '""'  # the members from some place on: if none came before, and if one did
    for member, is_required in reversed(members):
        skipped = "" if is_required else f" | {first}"
        first = grammar.rule(f"{member} {later}{skipped}")
        later = grammar.rule(f"({comma} {member}){'' if is_required else '?'} {later}")
    return first
