"""How a model marks reasoning and tool calls, told from its chat template."""

from dataclasses import dataclass

from corelm.configs.api import ApiConfig
from corelm.configs.errors import StartError
from corelm.server.chat.parsers.base import THINK_CLOSE, THINK_OPEN, OutputParser, Thinking
from corelm.server.chat.parsers.json_calls import HermesCalls, LlamaCalls
from corelm.server.chat.parsers.xml_calls import XmlCalls

CALL_PARSERS: dict[str, type[OutputParser]] = {
    "hermes": HermesCalls,
    "llama3_json": LlamaCalls,
    "qwen3_xml": XmlCalls,
    "qwen3_coder": XmlCalls,
}
REASONING_PARSERS = ("qwen3", "deepseek_r1")  # both are <think> tags


@dataclass(frozen=True)
class Dialect:
    template: str
    thinks: bool
    calls: type[OutputParser] | None  # None if its tools take a form that we cannot parse

    @classmethod
    def of(cls, template: str, settings: ApiConfig) -> "Dialect":
        for flag, name, known in (
            ("--reasoning-parser", settings.reasoning_parser, REASONING_PARSERS),
            ("--tool-call-parser", settings.tool_call_parser, CALL_PARSERS),
        ):
            if name and name not in known:
                raise StartError(f"{flag} {name} is not implemented: use {' or '.join(known)}")
        calls = CALL_PARSERS.get(settings.tool_call_parser or _tool_call_parser(template))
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


def _tool_call_parser(template: str) -> str:
    if "tool_calls" not in template:
        return "hermes"  # messages.py tells such a model of its tools in this form
    if HermesCalls.open in template:
        return "qwen3_xml" if "<function=" in template else "hermes"
    return "llama3_json" if '"parameters": ' in template else ""
