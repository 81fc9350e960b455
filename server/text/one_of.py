"""Proves that no value matches two branches of a oneOf, so that anyOf can stand for it."""

from collections.abc import Hashable, Iterator
from itertools import combinations, product
from typing import Any

from corelm.server.schema import Json
from corelm.server.text.schema_options import Option, OptionReader, UnreadableSchemaError

MAX_STEPS = 300_000  # for all of a schema's unions; one of 500 objects takes most of them
MAX_DEPTH = 3  # of the properties and items that are compared


class OneOfProver:
    def __init__(self, reader: OptionReader) -> None:
        # The proofs hold once each of these objects requires that property. pydantic does not
        # require a tag that has a default, although it cannot read the union without one.
        self.tags_to_require: dict[tuple[int, str], Json] = {}
        self._reader = reader
        self._known: dict[tuple[int, ...], list[Option]] = {}

    def is_disjoint(self, union: Json) -> bool:
        """False if its branches overlap, or might."""
        branches = []
        for branch in union["oneOf"]:
            self._step()
            branches.append(self._reader.options(branch, beside=(union,)))
        if all(option.choices for options in branches for option in options):  # a titled enum
            values = [
                {(o.kind, v) for o in options for v in o.choices or ()} for options in branches
            ]
            return len(set().union(*values)) == sum(map(len, values))
        return all(
            self._differ_in_tag(a, b) or self._are_apart(a, b, MAX_DEPTH)
            for first, second in combinations(filter(None, branches), 2)
            for a, b in product(first, second)
        )

    def _differ_in_tag(self, a: Option, b: Option) -> bool:
        if not a.kind == b.kind == "object":
            return False
        for name in a.properties:
            self._step()
            if name not in b.properties:
                continue
            ours, theirs = self._options(a.schemas_of(name)), self._options(b.schemas_of(name))
            are_tags = all(
                options and all(o.choices for o in options) for options in (ours, theirs)
            )
            if are_tags and self._all_apart(ours, theirs, 0):
                if name not in a.required and name not in b.required:
                    for part in (a.properties[name], b.properties[name]):
                        self.tags_to_require[id(part), name] = part
                return True
        return False

    def _all_apart(self, ours: list[Option], theirs: list[Option], depth: int) -> bool:
        return all(self._are_apart(a, b, depth) for a, b in product(ours, theirs))

    def _are_apart(self, a: Option, b: Option, depth: int) -> bool:
        self._step()
        if a.kind != b.kind or a.bounds[1] < b.bounds[0] or b.bounds[1] < a.bounds[0]:
            return True
        if choices := a.choices or b.choices:
            self._step(len(choices) // 16)
            return not any(_may_allow(a, value) and _may_allow(b, value) for value in choices)
        return depth > 0 and any(
            self._all_apart(self._options(ours), self._options(theirs), depth - 1)
            for ours, theirs in _certain_members(a, b)
        )

    def _options(self, schemas: list[Any]) -> list[Option]:
        key = tuple(id(schema) for schema in schemas if schema is not True)
        if key not in self._known:
            self._known[key] = self._reader.options(*schemas)
        return self._known[key]

    def _step(self, steps: int = 1) -> None:
        self._reader.steps += steps
        if self._reader.steps > MAX_STEPS:
            raise UnreadableSchemaError("it has too many alternatives")


def _may_allow(option: Option, value: Hashable) -> bool:
    if option.choices is not None:
        return value in option.choices
    size = len(value) if isinstance(value, str | tuple | frozenset) else value
    if not isinstance(size, int | float):
        return True
    return option.bounds[0] <= (size, 0) <= option.bounds[1] and not (
        option.is_integer and size % 1
    )


def _certain_members(a: Option, b: Option) -> Iterator[tuple[list[Any], list[Any]]]:
    """The schemas in each, for the members that a value of both would have."""
    if a.kind == "object":
        yield from ((a.schemas_of(name), b.schemas_of(name)) for name in a.required | b.required)
    elif a.kind == "array" and max(a.bounds[0], b.bounds[0]) >= (1, 0):
        yield _first_item(a), _first_item(b)


def _first_item(array: Option) -> list[Any]:
    stated = (part.get("prefixItems") or part.get("items", True) for part in array.parts)
    return [next(iter(items), True) if isinstance(items, list) else items for items in stated]
