"""The parsers by name. To add a form of tool call, subclass OutputParser and add it here."""

from corelm.configs.chat import ChatConfig
from corelm.configs.errors import StartError
from corelm.server.chat.parsers.base import OutputParser
from corelm.server.chat.parsers.json_calls import HermesCalls, LlamaCalls
from corelm.server.chat.parsers.list_calls import (
    GraniteCalls,
    MistralCalls,
    MistralNamedCalls,
    PhiCalls,
)
from corelm.server.chat.parsers.xml_calls import XmlCalls

# Without --tool-call-parser, the first that recognizes the chat template is used.
CALL_PARSERS: dict[str, type[OutputParser]] = {
    "mistral_named": MistralNamedCalls,
    "mistral": MistralCalls,
    "phi4_mini_json": PhiCalls,
    "granite": GraniteCalls,
    "hermes": HermesCalls,
    "granite4": HermesCalls,
    "llama3_json": LlamaCalls,
    "qwen3_xml": XmlCalls,
    "qwen3_coder": XmlCalls,
}
REASONING_PARSERS = ("qwen3", "deepseek_r1")  # both are <think> tags


def check_parser_names(settings: ChatConfig) -> None:
    for flag, name, known in (
        ("--reasoning-parser", settings.reasoning_parser, REASONING_PARSERS),
        ("--tool-call-parser", settings.tool_call_parser, CALL_PARSERS),
    ):
        if name and name not in known:
            raise StartError(f"{flag} {name} is not implemented: use {' or '.join(sorted(known))}")


def tool_call_parser(
    template: str, name: str | None, shows_tools: bool
) -> type[OutputParser] | None:
    """None if the template writes tool calls in a form that we cannot parse."""
    found = next((parser for parser in CALL_PARSERS.values() if parser.recognizes(template)), None)
    if name:  # one name may stand for an older form and a newer one
        is_newer = name == "mistral" and found is MistralNamedCalls
        return found if is_newer else CALL_PARSERS[name]
    if shows_tools or (found and found.tools_in_system):
        return found
    return HermesCalls  # tool_prompt.py describes the tools to such a model in this form
