"""What a chat template can show, as found by rendering it, and how its model marks a reply."""

from collections.abc import Callable
from dataclasses import dataclass

from corelm.configs.chat import ChatConfig
from corelm.server.chat.parsers.base import OutputParser, Thinking
from corelm.server.chat.parsers.harmony import ASSISTANT as HARMONY_OPENING
from corelm.server.chat.parsers.harmony import HarmonyCalls
from corelm.server.chat.parsers.registry import check_parser_names, choose_parsers
from corelm.server.chat.parsers.thought_marks import ThoughtMarks
from corelm.server.schema import Json

Render = Callable[..., str]  # from messages, tools and variables; empty if the template refuses
USER, ASSISTANT = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
FIRST, SECOND = "first_probe", "second_probe"
CALL_ID = "abcdefghi"  # Mistral's templates insist on nine characters


@dataclass(frozen=True)
class Dialect:
    template: str
    thought: ThoughtMarks | None
    calls: type[OutputParser] | None  # None if its tools take a form that we cannot parse
    shows_tools: bool
    shows_past_calls: bool  # and their results
    shows_results: bool
    shows_system: bool
    shows_late_system: bool  # wherever it stands, and with no change to what comes before
    sets_developer_apart: bool  # from the system
    result_role: str
    after_reply: str  # the text with which it goes on from the assistant's

    @property
    def knows_tools(self) -> bool:
        """Whether its model was trained on a form of its own."""
        return self.shows_tools or bool(self.calls and self.calls.tools_in_system)

    @property
    def is_harmony(self) -> bool:
        return self.calls is HarmonyCalls

    @classmethod
    def of(cls, template: str, settings: ChatConfig, render: Render) -> "Dialect":
        def shows(words: list[str], messages: list[Json], tools: list[Json] | None = None) -> bool:
            return all(map(render(messages, tools).__contains__, words))

        check_parser_names(settings)
        parameters = {"type": "object", "properties": {}, "required": []}
        function = {"name": FIRST, "description": "A tool.", "parameters": parameters}
        tools: list[Json] = [{"type": "function", "function": function}]
        call = {"id": CALL_ID, "type": "function", "function": {"name": SECOND, "arguments": {}}}
        result = {"role": "tool", "tool_call_id": CALL_ID, "content": "its_result"}
        history: list[Json] = [USER, {**ASSISTANT, "content": "", "tool_calls": [call]}, result]
        system = {"role": "system", "content": FIRST}
        shows_tools = shows([FIRST], [USER], tools)
        first_prompt = render([USER], add_generation_prompt=True)
        is_environment = _names(template, "environment") and not _names(template, "tool")
        result_role = "environment" if is_environment else "tool"
        probe = {**USER, "content": SECOND}
        start = render([probe]).partition(SECOND)[0]
        late = [render([*turns, system, USER]) for turns in ([probe], [probe, ASSISTANT])]
        return cls(
            template,
            *choose_parsers(template, settings, shows_tools, first_prompt),
            shows_tools,
            shows_tools and shows([SECOND, "its_result"], history, tools),
            shows(["its_result"], [USER, ASSISTANT, result | {"role": result_role}]),
            shows([FIRST], [system, USER]),
            all(FIRST in prompt and prompt.startswith(start) for prompt in late),
            render([system | {"role": "developer"}, USER]) != render([system, USER]),
            result_role,
            render([USER, {**ASSISTANT, "content": FIRST}, USER]).partition(FIRST)[2],
        )

    def names(self, word: str) -> bool:
        return _names(self.template, word)

    def has_role(self, role: str) -> bool:
        return self.names(role) and (role != "developer" or self.sets_developer_apart)

    def thinking_after(self, prompt: str, reply_so_far: str | None = None) -> Thinking:
        """`reply_so_far` is the message that the model is to continue, if any."""
        if self.is_harmony:
            return Thinking.MAY_START if prompt.endswith(HARMONY_OPENING) else Thinking.OFF
        if not (thought := self.thought):
            return Thinking.OFF
        if reply_so_far:
            return Thinking.STARTED if thought.is_open_after(reply_so_far) else Thinking.OFF
        if prompt.rstrip().endswith(thought.open):
            return Thinking.STARTED
        return Thinking.OFF if prompt.rstrip().endswith(thought.close) else Thinking.MAY_START


def _names(template: str, word: str) -> bool:
    return f'"{word}"' in template or f"'{word}'" in template
