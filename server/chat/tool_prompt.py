"""Tools, calls and results in plain messages, for a chat template that would drop them.

benchmarks/tool_use.py measures the wording.
"""

import json
from collections.abc import Callable, Iterable
from itertools import groupby

from corelm.server.schema import Json

# Without the examples, a small model answers every message with a call.
PREAMBLE = """You are a helpful assistant with these functions:
{tools}

Most messages need no function: answer those in plain words.

User: Hi there
Assistant: Hello! How can I help?
User: How many legs has a spider?
Assistant: A spider has eight legs.
User: (a request that a function serves)
Assistant: {call}"""
EXAMPLE = '<tool_call>[{"name": "function_name", "arguments": {"argument": "value"}}]</tool_call>'
# After a second call in a row, a small model would go on repeating its calls.
REMINDER = "\nIf that is all you need, tell me the answer in a sentence."
PLAIN_SCHEMA = {"type", "title", "properties", "required", "additionalProperties"}
PLAIN_PROPERTY = {"type", "title", "description"}


def describe_tools(turns: list[Json], tools: list[Json]) -> list[Json]:
    listed = "\n".join(_describe(tool["function"]) for tool in tools)
    has_system = turns[0]["role"] == "system"
    own = turns[0]["content"] + "\n\n" if has_system else ""
    return [
        {"role": "system", "content": own + PREAMBLE.format(tools=listed, call=EXAMPLE)},
        *turns[has_system:],
    ]


def _describe(function: Json) -> str:
    """As a signature where that says it all. From a schema, small models copy "type"."""
    schema = function.get("parameters") or {}
    listed, required = schema.get("properties", {}), schema.get("required", [])
    is_plain = (
        schema.keys() <= PLAIN_SCHEMA
        and isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(own, dict) and own.keys() <= PLAIN_PROPERTY for own in listed.values())
    )
    if not is_plain:
        return json.dumps(function, ensure_ascii=False)
    arguments = (
        f"{name}{'?' * (name not in required)}: {own.get('type', 'any')}"
        for name, own in listed.items()
    )
    notes = (
        f" {name}: {own['description']}" for name, own in listed.items() if "description" in own
    )
    about = f"{function.get('description') or ''}{''.join(notes)}"
    return f"{function['name']}({', '.join(arguments)}): {about}"


def _as_list(calls: list[Json]) -> str:
    return f"<tool_call>{json.dumps(calls, ensure_ascii=False)}</tool_call>"


def spell_out_calls(turns: list[Json], write: Callable[[list[Json]], str] = _as_list) -> list[Json]:
    names = {c["id"]: c["function"]["name"] for turn in turns for c in turn.get("tool_calls", ())}
    spelt: list[Json] = []
    rounds = 0  # of results, since the user last spoke
    for are_results, run in groupby(turns, lambda turn: turn["role"] == "tool"):
        if are_results:
            results = "\n".join(_result(turn, names) for turn in run)
            spelt.append({"role": "user", "content": results + REMINDER * (rounds > 0)})
            rounds += 1
        else:
            others = write_calls(run, write)
            rounds = 0 if any(turn["role"] == "user" for turn in others) else rounds
            spelt += others
    return spelt


def _result(turn: Json, names: dict[str, str]) -> str:
    name = names.get(str(turn.get("tool_call_id"))) or turn.get("name")
    return f"The function {name} returned: {turn['content']}" if name else turn["content"]


def write_calls(turns: Iterable[Json], write: Callable[[list[Json]], str]) -> list[Json]:
    """Each turn's calls become a part of its text."""
    written = []
    for turn in turns:
        if calls := [call["function"] for call in turn.get("tool_calls", ())]:
            turn = turn | {"content": f"{turn['content']}\n{write(calls)}".lstrip("\n")}
            del turn["tool_calls"]
        written.append(turn)
    return written


def attach_tools(
    turns: list[Json], tools: list[Json], attach: Callable[[Json, list[Json]], Json]
) -> list[Json]:
    """For a template that prints the tools in a field of a system message."""
    has_system = turns[0]["role"] == "system"
    system = turns[0] if has_system else {"role": "system", "content": "You can call these tools."}
    return [attach(system, tools), *turns[has_system:]]
