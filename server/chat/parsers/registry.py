"""The parsers by name. To add a form of tool call, subclass OutputParser and add it here."""

from corelm.configs.chat import ChatConfig
from corelm.configs.errors import StartError
from corelm.server.chat.parsers.base import OutputParser
from corelm.server.chat.parsers.gemma_calls import GemmaCalls
from corelm.server.chat.parsers.harmony import HARMONY_THOUGHT, HarmonyCalls
from corelm.server.chat.parsers.json_calls import HermesCalls, LlamaCalls
from corelm.server.chat.parsers.list_calls import (
    GraniteCalls,
    MistralCalls,
    MistralNamedCalls,
    PhiCalls,
)
from corelm.server.chat.parsers.python_calls import LfmCalls, OlmoCalls
from corelm.server.chat.parsers.thought_marks import (
    GEMMA_THOUGHT,
    MISTRAL_THOUGHT,
    THINK_TAGS,
    ThoughtMarks,
)
from corelm.server.chat.parsers.xml_calls import XmlCalls

# Without --tool-call-parser, the first that recognizes the chat template is used.
CALL_PARSERS: dict[str, type[OutputParser]] = {
    "openai": HarmonyCalls,
    "gemma4": GemmaCalls,
    "lfm2": LfmCalls,
    "olmo3": OlmoCalls,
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
REASONING_PARSERS = {
    "qwen3": THINK_TAGS,
    "deepseek_r1": THINK_TAGS,
    "olmo3": THINK_TAGS,
    "mistral": MISTRAL_THOUGHT,
    "gemma4": GEMMA_THOUGHT,
    "openai_gptoss": HARMONY_THOUGHT,
}


def check_parser_names(settings: ChatConfig) -> None:
    for flag, name, known in (
        ("--reasoning-parser", settings.reasoning_parser, REASONING_PARSERS),
        ("--tool-call-parser", settings.tool_call_parser, CALL_PARSERS),
    ):
        if name and name not in known:
            raise StartError(f"{flag} {name} is not implemented: use {' or '.join(sorted(known))}")


def choose_parsers(
    template: str, settings: ChatConfig, shows_tools: bool, first_prompt: str
) -> tuple[ThoughtMarks | None, type[OutputParser] | None]:
    """A template may have no mark of a thought but the one that ends `first_prompt`."""
    thought = REASONING_PARSERS.get(settings.reasoning_parser or "")
    name = settings.tool_call_parser or ("openai" if thought is HARMONY_THOUGHT else None)
    calls = _call_parser(template, name, shows_tools)
    if thought and (thought is HARMONY_THOUGHT) != (calls is HarmonyCalls):
        raise StartError(
            "Harmony is one format for reasoning and calls: give --reasoning-parser openai_gptoss "
            "with --tool-call-parser openai, or neither"
        )
    if calls is HarmonyCalls:
        return HARMONY_THOUGHT, calls
    found = (
        marks
        for marks in REASONING_PARSERS.values()
        if marks is not HARMONY_THOUGHT
        and (marks.close in template or first_prompt.rstrip().endswith(marks.open))
    )
    return thought or next(found, None), calls


def _call_parser(template: str, name: str | None, shows_tools: bool) -> type[OutputParser] | None:
    """None if the template writes tool calls in a form that we cannot parse."""
    found = next((parser for parser in CALL_PARSERS.values() if parser.recognizes(template)), None)
    if name:  # one name may stand for an older form and a newer one
        is_newer = name == "mistral" and found is MistralNamedCalls
        return found if is_newer else CALL_PARSERS[name]
    if shows_tools or found is HarmonyCalls or (found and found.tools_in_system):
        return found
    return HermesCalls  # tool_prompt.py describes the tools to such a model in this form
