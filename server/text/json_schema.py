"""Removes the keywords of a JSON schema that narrow nothing, but that llguidance would refuse."""

from typing import Any

ANYTHING: list[Any] = [True, {}]
# The values with which a keyword allows every instance.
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
SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")


def simplified(schema: Any) -> Any:
    if isinstance(schema, list):
        return [*map(simplified, schema)]
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if value not in IDLE_VALUES.get(key, ())}
    for key, value in kept.items():
        if key in SUBSCHEMAS:
            kept[key] = simplified(value)
        elif key in SCHEMAS_BY_NAME and isinstance(value, dict):
            kept[key] = {name: simplified(part) for name, part in value.items()}
    return kept
