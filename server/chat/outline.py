"""Tells whether a template shows all of a conversation. Its own texts cannot tell that: they may
repeat, and a template may trim or quote them."""

import re

from corelm.server.schema import Json

LABEL = re.compile(r"corelm_part_\d+_")


class Outline:
    """The same conversation, with a label in place of each text, call and list of tools."""

    def __init__(self, turns: list[Json], tools: list[Json]) -> None:
        self._labels: set[str] = set()
        self.turns = [*map(self._turn, turns)]
        self.tools = [self._renamed(tool) for tool in tools[:1]]

    def is_all_in(self, prompt: str) -> bool:
        return self._labels <= set(LABEL.findall(prompt))

    def _turn(self, turn: Json) -> Json:
        turn = turn | {"content": self._label()} if turn["content"].strip() else turn
        calls = [self._renamed(call) for call in turn.get("tool_calls", ())]
        return turn | {"tool_calls": calls} if calls else turn

    def _renamed(self, item: Json) -> Json:
        return item | {"function": item["function"] | {"name": self._label()}}

    def _label(self) -> str:
        self._labels.add(label := f"corelm_part_{len(self._labels)}_")
        return label
