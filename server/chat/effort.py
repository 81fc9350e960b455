"""Gives a template the reasoning effort, in the variables and the words that it takes."""

from typing import get_args

from corelm.server.chat.conversation import Effort
from corelm.server.chat.dialect import USER, Dialect, Render
from corelm.server.schema import Json

LEVELS = get_args(Effort)
USUAL_LEVELS = ("low", "medium", "high")  # a template may just print these, without naming them


class EffortSpelling:
    def __init__(self, dialect: Dialect, render: Render) -> None:
        def prompt(**variables: object) -> str:
            return render([USER], add_generation_prompt=True, **variables)

        self._switches = ["enable_thinking"]
        if prompt(thinking=True) != prompt(thinking=False):
            self._switches.append("thinking")
        reads = "reasoning_effort" in dialect.template
        named = (level for level in LEVELS if level in USUAL_LEVELS or dialect.names(level))
        self._levels = [
            level
            for level in named
            if reads and prompt(reasoning_effort=level, enable_thinking=level != "none")
        ]

    def variables(self, effort: Effort | None) -> Json:
        if effort is None:
            return {}
        variables: Json = dict.fromkeys(self._switches, effort != "none")
        fitting = LEVELS[: LEVELS.index("medium")] if effort == "none" else LEVELS[1:]
        if levels := [level for level in reversed(self._levels) if level in fitting]:
            nearest = min(levels, key=lambda level: abs(LEVELS.index(level) - LEVELS.index(effort)))
            variables["reasoning_effort"] = nearest
        return variables
