"""How a model marks reasoning and tool calls, as detected from its chat template."""

from dataclasses import dataclass

from corelm.configs.chat import ChatConfig
from corelm.server.chat.parsers.base import THINK_CLOSE, THINK_OPEN, OutputParser, Thinking
from corelm.server.chat.parsers.registry import check_parser_names, tool_call_parser


@dataclass(frozen=True)
class Dialect:
    template: str
    thinks: bool
    calls: type[OutputParser] | None  # None if its tools take a form that we cannot parse

    @classmethod
    def of(cls, template: str, settings: ChatConfig) -> "Dialect":
        check_parser_names(settings)
        calls = tool_call_parser(template, settings.tool_call_parser)
        return cls(template, bool(settings.reasoning_parser) or THINK_CLOSE in template, calls)

    @property
    def knows_tools(self) -> bool:
        return "tool_calls" in self.template

    @property
    def has_one_system_message(self) -> bool:
        return "system message must be at the beginning" in self.template.lower()

    def knows_role(self, role: str) -> bool:
        return f'"{role}"' in self.template or f"'{role}'" in self.template

    def thinking_after(self, prompt: str, reply_so_far: str | None = None) -> Thinking:
        """`reply_so_far` is the message that the model is to continue, if any."""
        if not self.thinks:
            return Thinking.OFF
        if reply_so_far:
            is_open = reply_so_far.rfind(THINK_OPEN) > reply_so_far.rfind(THINK_CLOSE)
            return Thinking.STARTED if is_open else Thinking.OFF
        if prompt.rstrip().endswith(THINK_OPEN):
            return Thinking.STARTED
        return Thinking.OFF if prompt.rstrip().endswith(THINK_CLOSE) else Thinking.MAY_START
