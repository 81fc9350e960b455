"""The values of an XML tool call. A string is bare, so only the schema tells "5" from 5."""

import json
import re

from corelm.server.chat.parsers.loose_json import WORDS, mended
from corelm.server.schema import Json
from corelm.server.text.grammar import ANY_TEXT, Grammar, literal
from corelm.server.text.schema_options import BOUNDS, KINDS, Option

VALUE_END = "\n</parameter>"
# Whatever may end a value.
ENDINGS = r"<\s*(\/\s*parameter\s*>|parameter\s*=)|<\/function>\s*<\/tool_call>"
CONTAINERS = ("array", "object")
NUMBER_BOUNDS = {*BOUNDS["number"], "exclusiveMinimum", "exclusiveMaximum"}


def is_text(option: Option) -> bool:
    """Whether it allows any string, with at most a limit on the length."""
    limits = [part[key] for part in option.parts for key in option.rules if key in part]
    return (
        option.kind == "string"
        and not option.choices
        and option.rules <= {*BOUNDS["string"]}
        and all(type(limit) is int and limit >= 0 for limit in limits)
    )


def text_pattern(option: Option, character: str = ".") -> str:
    """The grammar of one that `is_text`, from the pattern of each character."""
    (least, _), (most, _) = option.bounds
    return f"/(?s:{character}{{{max(least, 0)},{most if isinstance(most, int) else ''}}})/"


def as_json(text: str, options: list[Option]) -> str:
    """The value that the text spells, if it is of a kind that fits. Else the text as a string."""
    strings = [option for option in options if option.kind == "string"]
    if any(text in (option.choices or ()) and not option.rules for option in strings):
        return literal(text)
    spelled, value = _read(text)
    if not strings and isinstance(value, str):  # it is in quotes by mistake
        spelled, value = _read(value)
    elif not strings and text.strip().isalpha():  # such as TRUE or none
        spelled, value = _read(WORDS.get(text.strip().capitalize(), text.lower()))
    fitting = [option for option in options if option.kind == KINDS[type(value)]]
    if any(map(is_text, options)):
        fitting = [option for option in fitting if _is_no_text(text, value, option)]
    return spelled if spelled and fitting else literal(text)


def _read(text: str) -> tuple[str | None, object]:
    try:
        return (spelled := mended(text)), json.loads(spelled or "null")
    except ValueError:  # an integer of thousands of digits
        return None, None


def _is_no_text(text: str, value: object, option: Option) -> bool:
    """Where a string would do too, a value must surely be valid to count as something else."""
    if option.kind in CONTAINERS:  # `value_rule` sees to their contents
        return text.lstrip().startswith(("[", "{"))
    if option.kind == "string" or (option.choices and value not in option.choices):
        return False
    if option.kind == "number" and isinstance(value, int | float):
        least, most = option.bounds
        is_whole = isinstance(value, int) or not option.is_integer
        return is_whole and option.rules <= NUMBER_BOUNDS and least <= (value, 0) <= most
    return not option.rules


def value_rule(grammar: Grammar, options: list[Option], schema: Json) -> str:
    """A value and its end mark: bare where that can be enforced, else as JSON."""
    texts = [*filter(is_text, options)]
    others = [option for option in options if not is_text(option)]
    rules = [literal(word + VALUE_END) for option in others for word in bare_words(option)]
    in_json = [option for option in others if not bare_words(option)]
    banned = f"{ANY_TEXT} /{ENDINGS}/ {ANY_TEXT}"
    if texts:  # these cover the rest, but for an array or object that must be checked
        in_json = [o for o in in_json if o.kind in CONTAINERS and (o.rules or o.choices)]
        banned += r" | /(?s:\s*[\[{].*)/" * bool(in_json)
        schema = schema | {"type": CONTAINERS}
    for option in texts:
        text = f"({text_pattern(option)} & ~({banned}))"
        rules.append(grammar.terminal(f"{text} {literal(VALUE_END)}"))
    if in_json:
        rules.append(f"{grammar.json_schema(schema)} {literal(VALUE_END)}")
    return f"({' | '.join(rules)})"


def bare_words(option: Option) -> list[str]:
    """All the ways to write it bare, if they are few. Templates print Python's words."""
    if option.rules or option.kind not in ("null", "boolean", "string"):
        return []
    if option.kind == "string":
        choices = sorted(map(str, option.choices or ()))
        return [] if any(re.search(ENDINGS, choice) for choice in choices) else choices
    values = option.choices or ([None] if option.kind == "null" else [True, False])
    return [spell(value) for value in values for spell in (str, json.dumps)]
