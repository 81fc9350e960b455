"""Reads a JSON schema as a flat list of options, each for one kind of value."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from corelm.server.schema import Json

MAX_STEPS = 20_000  # for one list of options: nested unions multiply
KINDS = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string"}
KINDS |= {list: "array", dict: "object"}
# The keywords for the least and the greatest number, or size.
BOUNDS = {
    "number": ("minimum", "maximum"),
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
    "object": ("minProperties", "maxProperties"),
}
# The other keywords that narrow a kind, apart from type, const and enum.
RULES = {
    "number": {"exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "string": {"pattern", "format"},
    "array": {"items", "prefixItems", "contains", "uniqueItems", "unevaluatedItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties"}
    | {"propertyNames", "dependencies", "dependentRequired", "dependentSchemas"}
    | {"unevaluatedProperties"},
}
GENERAL_RULES = {"not", "if", "$dynamicRef", "$recursiveRef"}

Parts = tuple[Json, ...]


class UnreadableSchemaError(ValueError):
    """It is too involved, or refers to what we cannot find."""


@dataclass(frozen=True)
class Option:
    """Values of one kind that satisfy all `parts`, whose unions and references are followed."""

    kind: str
    parts: Parts
    choices: frozenset[Hashable] | None  # from const and enum, each `frozen`

    @cached_property
    def rules(self) -> set[str]:
        """The keywords that narrow it, apart from type, const and enum."""
        known = GENERAL_RULES.union(BOUNDS.get(self.kind, ()), RULES.get(self.kind, ()))
        return {key for part in self.parts for key in known if key in part}

    @cached_property
    def is_integer(self) -> bool:
        types = map(_types, self.parts)
        return self.kind == "number" and any("number" not in names for names in types)

    @cached_property
    def bounds(self) -> tuple[tuple[float, int], tuple[float, int]]:
        """Each is a number, and the side of it on which an exclusive bound lies: 1, -1 or 0."""
        least, most = BOUNDS.get(self.kind, ("", ""))
        low = [(-math.inf, 0), *((n, 0) for n in self._numbers(least))]
        high = [(math.inf, 0), *((n, 0) for n in self._numbers(most))]
        if self.kind == "number":
            low += [(n, 1) for n in self._numbers("exclusiveMinimum")]
            high += [(n, -1) for n in self._numbers("exclusiveMaximum")]
        return max(low), min(high)

    @cached_property
    def properties(self) -> dict[str, Json]:
        """Each listed name, with the last part that lists it."""
        return {name: part for part in self.parts for name in _field(part, "properties", dict)}

    @cached_property
    def required(self) -> dict[str, None]:
        names = (name for part in self.parts for name in _field(part, "required", list))
        return dict.fromkeys(map(str, names))

    def schemas_of(self, name: str) -> list[Any]:
        """Those that a property must satisfy, apart from patternProperties."""
        return [
            _field(part, "properties", dict).get(
                name, "patternProperties" in part or part.get("additionalProperties", True)
            )
            for part in self.parts
        ]

    def _numbers(self, key: str) -> list[float]:
        return [part[key] for part in self.parts if type(part.get(key)) in (int, float)]


class OptionReader:
    """It takes oneOf for anyOf, and skips keywords whose values are malformed."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.steps = 0  # of all work so far
        self._last_step = 0

    def options(self, *schemas: Any, beside: Parts = ()) -> list[Option]:
        """For values that satisfy all `schemas`, and the plain keywords of those `beside`."""
        self._last_step = self.steps + MAX_STEPS
        try:
            found = self._expand({"allOf": [*schemas]}, [beside])
            return [option for parts in found for option in self._by_kind(parts)]
        except RecursionError as error:
            raise UnreadableSchemaError("it refers to itself, or is nested too deeply") from error

    def target(self, reference: Any) -> Any:
        """What a JSON pointer such as #/$defs/Name points to."""
        start, *keys = unquote(str(reference)).split("/")
        found = self.root if start == "#" else None
        for key in keys:
            if isinstance(found, list) and key.isdecimal() and int(key) < len(found):
                found = found[int(key)]
            else:
                key = key.replace("~1", "/").replace("~0", "~")
                found = found.get(key) if isinstance(found, dict) else None
        if found is None:
            raise UnreadableSchemaError(f"{str(reference)[:50]!r} points to no part of it")
        return found

    def _expand(self, schema: Any, found: list[Parts]) -> list[Parts]:
        """Joins each of `found` with each alternative of `schema`."""
        self._spend(1 + sum(1 + len(parts) // 16 for parts in found) // 2)
        if not isinstance(schema, dict):
            return [] if schema is False else found
        found = [(*parts, schema) for parts in found]
        if "$ref" in schema:
            found = self._expand(self.target(schema["$ref"]), found)
        for other in _field(schema, "allOf", list):
            found = self._expand(other, found)
        for key in ("anyOf", "oneOf"):
            if branches := _field(schema, key, list):
                found = [parts for branch in branches for parts in self._expand(branch, found)]
        return found

    def _by_kind(self, parts: Parts) -> list[Option]:
        lists = [[part["const"]] for part in parts if "const" in part]
        lists += [part["enum"] for part in parts if isinstance(part.get("enum"), list)]
        self._spend(sum(map(len, lists)) // 16)
        types = [{name.replace("integer", "number") for name in _types(part)} for part in parts]
        options = []
        for kind in dict.fromkeys(KINDS.values()):
            if all(kind in names for names in types):
                sets = [{frozen(v) for v in values if KINDS[type(v)] == kind} for values in lists]
                choices = frozenset(set.intersection(*sets)) if sets else None
                if choices is None or choices:
                    options.append(Option(kind, parts, choices))
        return options

    def _spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > self._last_step:
            raise UnreadableSchemaError("it has too many alternatives")


def frozen(value: Any) -> Hashable:
    """Values that are equal as JSON stay equal."""
    if isinstance(value, dict):
        return frozenset((key, frozen(item)) for key, item in value.items())
    return tuple(map(frozen, value)) if isinstance(value, list) else value


def _field(schema: Json, key: str, kind: type) -> Any:
    return schema[key] if isinstance(schema.get(key), kind) else kind()


def _types(schema: Json) -> list[str]:
    stated = schema.get("type", [*KINDS.values()])
    return [*map(str, stated)] if isinstance(stated, list) else [str(stated)]
