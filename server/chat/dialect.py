"""What a chat template can show, as found by rendering it, and how its model marks a reply."""

from collections.abc import Callable
from dataclasses import dataclass

from corelm.configs.chat import ChatConfig
from corelm.server.chat.parsers.base import THINK_CLOSE, THINK_OPEN, OutputParser, Thinking
from corelm.server.chat.parsers.registry import check_parser_names, tool_call_parser
from corelm.server.schema import Json

Render = Callable[..., str]  # from messages, tools and variables; empty if the template refuses
USER, ASSISTANT = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
FIRST, SECOND = "first_probe", "second_probe"
CALL_ID = "abcdefghi"  # Mistral's templates insist on nine characters


@dataclass(frozen=True)
class Dialect:
    template: str
    thinks: bool
    calls: type[OutputParser] | None  # None if its tools take a form that we cannot parse
    shows_tools: bool
    shows_past_calls: bool  # and their results
    shows_results: bool
    shows_system: bool
    shows_late_system: bool  # wherever it stands
    after_reply: str  # the text with which it goes on from the assistant's

    @property
    def knows_tools(self) -> bool:
        """Whether its model was trained on a form of its own."""
        return self.shows_tools or bool(self.calls and self.calls.tools_in_system)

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
        return cls(
            template,
            bool(settings.reasoning_parser) or THINK_CLOSE in template,
            tool_call_parser(template, settings.tool_call_parser, shows_tools),
            shows_tools,
            shows_tools and shows([SECOND, "its_result"], history, tools),
            shows(["its_result"], [USER, ASSISTANT, result]),
            shows([FIRST], [system, USER]),
            all(shows([FIRST], [*turns, system, USER]) for turns in ([USER], [USER, ASSISTANT])),
            render([USER, {**ASSISTANT, "content": FIRST}, USER]).partition(FIRST)[2],
        )

    def names(self, word: str) -> bool:
        return f'"{word}"' in self.template or f"'{word}'" in self.template

    def thinking_after(self, prompt: str, reply_so_far: str | None = None) -> Thinking:
        """`reply_so_far` is the message that the model is to continue, if any."""
        if not self.thinks:
            return Thinking.OFF
        if reply_so_far:
            return Thinking.STARTED if ends_in_thought(reply_so_far) else Thinking.OFF
        if prompt.rstrip().endswith(THINK_OPEN):
            return Thinking.STARTED
        return Thinking.OFF if prompt.rstrip().endswith(THINK_CLOSE) else Thinking.MAY_START


def ends_in_thought(text: str) -> bool:
    return text.rfind(THINK_OPEN) > text.rfind(THINK_CLOSE)
