"""Reshapes a history that a chat template refuses, or of which it would drop a part."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import groupby, takewhile

from corelm.server.chat.dialect import Dialect
from corelm.server.chat.parsers.base import OutputParser
from corelm.server.chat.parsers.harmony import ASSISTANT, COMMENTARY, END, MESSAGE
from corelm.server.chat.tool_prompt import spell_out_calls, write_calls
from corelm.server.schema import Json

Turns = list[Json]
Repair = Callable[[Turns], Turns]


def fewest_repairs(dialect: Dialect, is_enough: Callable[[Sequence[Repair]], bool]) -> list[Repair]:
    """Starts from all that there are, and leaves out each that it can, the most drastic first."""
    write = (dialect.calls or OutputParser).write
    needed: list[Repair] = [
        _as_one_turn,
        partial(spell_out_calls, write=write),
        *[partial(write_calls, write=write)] * dialect.shows_results,
        late_system_as_user,
        partial(_system_as_user, is_at_end=dialect.shows_system),
        _preambles if dialect.is_harmony else _text_before_calls,
        _one_call_a_turn,
        _one_opening_system,
        _alternating,
        _no_empty_reply,
    ]
    for repair in [*needed]:
        if is_enough(others := [other for other in needed if other is not repair]):
            needed = others
    return needed


def repaired(turns: Turns, repairs: Sequence[Repair]) -> Turns:
    return reduce(lambda so_far, repair: repair(so_far), repairs, turns)


def _as_one_turn(turns: Turns) -> Turns:
    turns = spell_out_calls(turns)
    end = len(turns) - (turns[-1]["role"] == "assistant")  # which may be there to be continued
    text = "\n\n".join(f"{turn['role']}: {turn['content']}" for turn in turns[:end])
    return [{"role": "user", "content": text}, *turns[end:]]


def late_system_as_user(turns: Turns) -> Turns:
    """It stays in its place, so the prompt before it stays cached."""
    opening = _opening_system(turns)
    late = turns[len(opening) :]
    return opening + [
        turn | {"role": "user"} if turn["role"] == "system" else turn for turn in late
    ]


def _system_as_user(turns: Turns, is_at_end: bool) -> Turns:
    """`is_at_end` suits a template that puts it into the last turn, if that is the user's."""
    if not (opening := _opening_system(turns)):
        return turns
    turns = turns[len(opening) :]
    users = [place for place, turn in enumerate(turns) if turn["role"] == "user"]
    place = users[-1] if users and is_at_end else 0
    end = place + (place in users)
    return [*turns[:place], _joined(opening + turns[place:end]) | {"role": "user"}, *turns[end:]]


def _text_before_calls(turns: Turns) -> Turns:
    apart = []
    for turn in turns:
        if "tool_calls" in turn and turn["content"].strip():
            apart.append({key: value for key, value in turn.items() if key != "tool_calls"})
            turn = {"role": turn["role"], "content": "", "tool_calls": turn["tool_calls"]}
        apart.append(turn)
    return apart


def _preambles(turns: Turns) -> Turns:
    """Harmony's template takes a text or a thought before a call, and drops it once the model has
    answered. Until then, the text follows the thought as the model wrote it."""
    is_in_round = (turn["role"] == "tool" or "tool_calls" in turn for turn in reversed(turns))
    start = len(turns) - len([*takewhile(bool, is_in_round)])
    reshaped = _text_before_calls(turns[:start])
    for turn in turns[start:]:
        if "tool_calls" in turn and turn["content"]:
            parts = filter(None, [turn.get("reasoning_content"), turn["content"]])
            thought = f"{END}{ASSISTANT}{COMMENTARY}{MESSAGE}".join(parts)
            turn = turn | {"content": "", "reasoning_content": thought, "thinking": thought}
        reshaped.append(turn)
    return reshaped


def _one_call_a_turn(turns: Turns) -> Turns:
    """Each call is followed by its result: the one with its id, or else the one in its place."""
    rounds: list[tuple[Json, Turns]] = []  # each turn, and the results after it
    for turn in turns:
        if turn["role"] == "tool" and rounds:
            rounds[-1][1].append(turn)
        else:
            rounds.append((turn, []))
    apart = []
    for turn, results in rounds:
        calls, silent = turn.get("tool_calls", []), {"role": turn["role"], "content": ""}
        places = {call["id"]: place for place, call in enumerate(calls) if call["id"]}
        asking = [
            (silent if at else turn) | {"tool_calls": [call]} for at, call in enumerate(calls)
        ]
        ranked = [*enumerate(asking or [turn])]
        ranked += [(places.get(str(r.get("tool_call_id")), at), r) for at, r in enumerate(results)]
        apart += [each for _, each in sorted(ranked, key=lambda pair: pair[0])]
    return apart


def _one_opening_system(turns: Turns) -> Turns:
    opening = _opening_system(turns)
    return [_joined(opening), *turns[len(opening) :]] if opening else turns


def _alternating(turns: Turns) -> Turns:
    """Joins one side's turns in a row, and fills a gap in the order with an empty turn."""
    ordered: Turns = []
    is_unanswered = False
    for (role, has_calls), group in groupby(turns, lambda t: (t["role"], "tool_calls" in t)):
        run = list(group)
        if role == "user" and is_unanswered:
            ordered.append({"role": "assistant", "content": ""})
        if role in ("assistant", "tool") and not is_unanswered:
            ordered.append({"role": "user", "content": ""})
        is_plain = role in ("user", "assistant") and not has_calls
        ordered += [_joined(run)] if is_plain else run
        if role != "system":
            is_unanswered = role != "assistant" or has_calls
    has_user = any(turn["role"] == "user" for turn in ordered)
    return ordered if has_user else [*ordered, {"role": "user", "content": ""}]


def _no_empty_reply(turns: Turns) -> Turns:
    return [
        turn | {"content": turn["content"] or " "}
        if turn["role"] == "assistant" and "tool_calls" not in turn
        else turn
        for turn in turns
    ]


def _opening_system(turns: Turns) -> Turns:
    return list(takewhile(lambda turn: turn["role"] == "system", turns))


def _joined(turns: Turns) -> Json:
    return turns[0] | {"content": "\n\n".join(turn["content"] for turn in turns if turn["content"])}
