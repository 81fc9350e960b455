"""Prepares a JSON schema for llguidance, so that all that its grammar allows is valid."""

import json
import math
from typing import Any, NamedTuple

from corelm.configs.errors import RequestError
from corelm.server.schema import Json
from corelm.server.text.one_of import OneOfProver
from corelm.server.text.schema_options import OptionReader, UnreadableSchemaError

ANYTHING: list[Any] = [True, {}]
# The values with which a keyword allows every instance. llguidance would still refuse it.
IDLE_VALUES: dict[str, list[Any]] = {
    "propertyNames": [*ANYTHING, {"type": "string"}],
    "uniqueItems": [False],
    "dependentRequired": [{}],
    "dependentSchemas": [{}],
    "dependencies": [{}],
    "unevaluatedProperties": ANYTHING,
    "unevaluatedItems": ANYTHING,
    "not": [False],
}
SCHEMAS_BY_NAME = ("properties", "patternProperties")
SUBSCHEMAS = ["items", "prefixItems", "additionalItems", "additionalProperties"]
SUBSCHEMAS += ["allOf", "anyOf", "oneOf"]
LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
REAL_DAY = {"pattern": rf"^(\d{{4}}-(0[^2]|1|02-([01]|2[0-8]))|{LEAP_YEAR}-02-29)"}
# For each bound on a number, the direction in which it allows less.
INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
ONE_OF_ADVICE = (
    "write anyOf, or give each branch another type, or a property with a const of its own"
)


class Enforceable(NamedTuple):
    schema: Json
    is_proven: bool  # that anyOf can stand for each oneOf; else llguidance must judge that
    has_free_keys: bool  # an object allows other keys beside those that it names


def enforceable(schema: Json, param: str) -> Enforceable:
    """A copy that allows no more than `schema`. Raises RequestError for what cannot be enforced."""
    reader = OptionReader(json.loads(json.dumps(schema)))
    parts, are_all = _parts_in_use(reader)
    for part in parts:
        _drop_idle_keywords(part)
        if problem := _problem(part):
            raise RequestError(f"{param} cannot be enforced: {problem}", param)
    if are_all:
        _settle_unions(
            reader, [part for part in parts if isinstance(part.get("oneOf"), list)], param
        )
    for part in parts:
        _tighten(part)
    has_free_keys = any(map(_has_free_keys, parts))
    choices = json.dumps([[p.get("const"), p.get("enum")] for p in parts], ensure_ascii=False)
    if has_free_keys and "\\u00" in choices.replace("\\\\", ""):
        raise RequestError(
            f"{param}: a control character in const or enum needs additionalProperties: false "
            "in each object",
            param,
        )
    return Enforceable(reader.root, are_all, has_free_keys)


def _parts_in_use(reader: OptionReader) -> tuple[list[Json], bool]:
    """The schema and its subschemas, and whether we could follow every reference as it is meant."""
    root = reader.root
    parts: dict[int, Json] = {}
    pending, is_lost = [root], False
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict) and id(part) not in parts:
            parts[id(part)] = part
            pending += [part.get(key) for key in SUBSCHEMAS] + _values(part, *SCHEMAS_BY_NAME)
            try:
                pending.append(reader.target(part.get("$ref", "#")))
            except UnreadableSchemaError:  # an anchor, perhaps
                pending += [] if is_lost else _values(root, "$defs", "definitions")
                is_lost = True
    found = [*parts.values()]
    # A reference counts from the nearest $id, which we take to be the root's.
    is_rebased = any("$id" in part for part in found[1:]) and any("$ref" in part for part in found)
    return found, not (is_lost or is_rebased)


def _values(schema: Json, *keys: str) -> list[Any]:
    return [[*schema[key].values()] for key in keys if isinstance(schema.get(key), dict)]


def _drop_idle_keywords(schema: Json) -> None:
    for key, idle in IDLE_VALUES.items():
        if key in schema and schema[key] in idle:
            del schema[key]
    schema.pop("discriminator", None)  # beside it, llguidance would refuse a recursive union
    if not isinstance(schema.get("items"), list):
        schema.pop("additionalItems", None)  # it would make llguidance overlook prefixItems


def _tighten(schema: Json) -> None:
    """llguidance allows February 29 in any year, and rounds a bound to the nearest float."""
    if schema.get("format") in ("date", "date-time"):
        schema["allOf"] = [*schema.get("allOf", []), REAL_DAY]
    for key, sign in INWARD.items():
        bound = schema.get(key)
        if isinstance(bound, int) and 2**53 < abs(bound) < 2**64 and float(bound) != bound:
            schema[key] = math.nextafter(bound, sign * math.inf)


def _has_free_keys(schema: Json) -> bool:
    names_keys = any(schema.get(key) for key in (*SCHEMAS_BY_NAME, "required"))
    return names_keys and schema.get("additionalProperties") is not False


def _problem(schema: Json) -> str | None:
    """What llguidance would accept, and then get wrong."""
    least, required = schema.get("minProperties"), schema.get("required")
    named = len({*map(str, required)}) if isinstance(required, list) else 0
    is_open = schema.get("additionalProperties") is not False or schema.get("patternProperties")
    if is_open and isinstance(least, int) and least > named + 1:
        return f"a key could be repeated to reach minProperties: lower it to {named + 1}"
    if _has_huge_integer([schema.get("const"), schema.get("enum")]):
        return "an integer beyond 2**53 in const or enum would be rounded: make it a string"
    return None


def _has_huge_integer(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_huge_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > 2**53


def _settle_unions(reader: OptionReader, unions: list[Json], param: str) -> None:
    prover = OneOfProver(reader)
    for union in unions:
        try:
            problem = "" if prover.is_disjoint(union) else "a value may match two of its branches"
        except UnreadableSchemaError as error:
            problem = str(error)
        if problem:
            shown = json.dumps(union["oneOf"])[:80]
            raise RequestError(
                f"{param}: the oneOf {shown} cannot be enforced, as {problem}: {ONE_OF_ADVICE}",
                param,
            )
    for (_, tag), part in prover.tags_to_require.items():
        if tag not in (required := part.get("required", [])):
            part["required"] = [*required, tag]
