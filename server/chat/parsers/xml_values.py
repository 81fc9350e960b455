"""The values of an XML tool call. A string is bare, so only the schema tells "5" from 5."""

import json
from typing import Any

from corelm.server.schema import Json
from corelm.server.text.grammar import ANY_TEXT, Grammar, literal

VALUE_ENDS = "</parameter>", "</function>\n</tool_call>"  # a model may forget the first
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates print them
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
TYPES |= {list: "array", dict: "object"}
# Keywords that do not narrow a value.
NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
NOTES |= {"$defs", "definitions"}


def options_of(schema: Any, root: Json) -> list[Json]:
    """The alternatives that a schema allows, without their notes. {} allows anything."""
    options, pending, seen = [], [schema], set()
    while pending:
        stated = pending.pop()
        pairs = stated.items() if isinstance(stated, dict) else ()
        match rules := {k: v for k, v in pairs if k not in NOTES and not k.startswith("x-")}:
            case {"anyOf": [_, *_] as others} | {"oneOf": [_, *_] as others} if len(rules) == 1:
                pending += others
            case {"allOf": [only]} if len(rules) == 1:
                pending.append(only)
            case {"type": [_, *_] as names} if len(rules) == 1:
                pending += [{"type": name} for name in names]
            case {"$ref": str(path)} if len(rules) == 1 and path not in seen:
                seen.add(path)
                target: Any = root
                for key in path.split("/")[1:]:
                    target = target.get(key) if isinstance(target, dict) else None
                pending.append(target)
            case _:
                options.append(rules)
    return options


def is_text(option: Json) -> bool:
    """Whether it allows any string, with at most a limit on the length."""
    lengths = {key: option[key] for key in ("minLength", "maxLength") if key in option}
    are_counts = all(type(length) is int and length >= 0 for length in lengths.values())
    return are_counts and option == {"type": "string"} | lengths


def as_json(text: str, options: list[Json]) -> str:
    """The text itself if it is JSON of a type that fits, else the text as a string."""
    spelled = PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = json.loads(spelled, parse_constant=int)  # `int` refuses NaN, as JSON does
    except (ValueError, RecursionError):
        return literal(text)
    kind = TYPES[type(value)]
    for option in options:
        stated = option.get("type", kind)
        names = stated if isinstance(stated, list) else [stated]
        fits = kind in names or (kind == "integer" and "number" in names)
        if fits and not is_text(option) and value in (_choices(option) or [value]):
            return spelled
    return literal(text)


def value_rule(grammar: Grammar, schema: Any, root: Json) -> str:
    """A value and its end mark: bare where that can be enforced, else as JSON."""
    end, rules, needs_json = literal(f"\n{VALUE_ENDS[0]}"), [], False
    options = options_of(schema, root)
    for option in options:
        choices = _choices(option)
        if is_text(option):
            name, marks = f"TEXT_{len(grammar.rules)}", " | ".join(map(literal, VALUE_ENDS))
            text = f"/(?s:.{{{option.get('minLength', 0)},{option.get('maxLength', '')}}})/"
            grammar.rules.append(f"{name}: ({text} & ~({ANY_TEXT} ({marks}) {ANY_TEXT})) {end}")
            rules.append(name)
        elif choices and all(isinstance(choice, str | bool | None) for choice in choices):
            words = [*map(str, choices), *(json.dumps(c) for c in choices if type(c) is not str)]
            rules += [literal(f"{word}\n{VALUE_ENDS[0]}") for word in words]
        else:
            needs_json = True
    if needs_json and not any(map(is_text, options)):
        schema = schema if isinstance(schema, dict) else {}
        text = json.dumps(schema)
        if '"$ref": "#' in text:  # references count from the root, which has to come along
            text = json.dumps(schema | {"$defs": {"root": root}})
        text = text.replace('"$ref": "#', '"$ref": "#/$defs/root')
        rules.append(f"{grammar.json_schema(text)} {end}")
    return f"({' | '.join(rules)})"


def _choices(option: Json) -> list[Any]:
    if option in ({"type": "null"}, {"type": "boolean"}):
        return [None] if option["type"] == "null" else [True, False]
    choices = [option["const"]] if "const" in option else option.get("enum")
    return choices if isinstance(choices, list) else []
