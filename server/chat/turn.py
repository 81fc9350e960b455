"""Plans one turn of a chat: its prompt, its grammar, and the parser for its reply."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from corelm.configs.errors import RequestError
from corelm.server.chat.conversation import NamedTool, TurnRequest
from corelm.server.chat.parsers.base import OutputParser, Thinking
from corelm.server.chat.parsers.harmony import HarmonyCalls
from corelm.server.chat.parsers.thought_marks import THINK_TAGS
from corelm.server.chat.template import ChatTemplate
from corelm.server.chat.turn_grammar import HarmonyGrammar, TurnGrammar
from corelm.server.schema import Json
from corelm.server.text.grammar import Grammar
from corelm.server.text.reply_form import ReplyForm, ThoughtLimit


@dataclass(frozen=True)
class Turn:
    prompt: str
    grammar: Grammar | None
    parser: Callable[[], OutputParser]  # makes one for each choice
    form: ReplyForm


def plan_turn(template: ChatTemplate, asked: TurnRequest, answer: Grammar | None = None) -> Turn:
    """`answer` is the grammar of a structured answer. It is extended in place to cover the turn."""
    dialect, functions = template.dialect, _callable_functions(asked)
    calls = dialect.calls if functions else None
    if functions and not calls:
        raise RequestError("this model's form of tool calls is not implemented", "tools")
    prompt = template.render(asked)
    continued = asked.messages[-1].text() if asked.continue_final_message else None
    thinking = dialect.thinking_after(prompt, continued)
    one_call = isinstance(asked.tool_choice, NamedTool) or not asked.parallel_tool_calls
    thought = dialect.thought or THINK_TAGS
    kind = HarmonyGrammar if dialect.is_harmony else TurnGrammar
    builder = kind(template.tokenizer, asked, thinking, answer, thought)
    banned = dialect.calls if asked.tools and not functions else None
    grammar = (
        builder.without_calls(banned)
        if banned and not answer
        else builder.build(functions, calls, one_call)
    )
    may_think = thinking is not Thinking.OFF
    marks = thought.tokens if may_think or thought.may_recur else ()
    reads = HarmonyCalls if dialect.is_harmony else calls or OutputParser
    parser = partial(reads, thinking, functions, one_call, thought)
    limit = None
    if may_think and asked.thinking_token_budget is not None:
        opening = "" if thinking is Thinking.STARTED else thought.open
        limit = ThoughtLimit(asked.thinking_token_budget, opening, thought.close)
    marks += calls.marks() if calls else ()
    form = ReplyForm(marks, template.end_token_ids, limit, template.end_text)
    return Turn(prompt, grammar, parser, form)


def _callable_functions(asked: TurnRequest) -> list[Json]:
    choice, functions = asked.tool_choice, [tool["function"] for tool in asked.tools]
    if isinstance(choice, NamedTool):
        functions = [function for function in functions if function["name"] == choice.function.name]
    if not functions and asked.must_call:
        raise RequestError(
            "tool_choice asks for a function that tools does not hold", "tool_choice"
        )
    return [] if choice == "none" else functions
