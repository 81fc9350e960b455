"""The grammar of one turn: its reasoning, then a structured answer or tool calls."""

import re
from itertools import cycle

from corelm.configs.errors import RequestError
from corelm.server.chat.conversation import TurnRequest
from corelm.server.chat.parsers import harmony
from corelm.server.chat.parsers.base import OutputParser, Thinking
from corelm.server.chat.parsers.thought_marks import THINK_TAGS, ThoughtMarks
from corelm.server.schema import Json
from corelm.server.text.grammar import ANY_TEXT, Grammar, literal
from corelm.server.text.tokenizer import Tokenizer

TOKEN_IN_MARK = re.compile(r"(<\|[^<>]+>)")


class TurnGrammar:
    def __init__(
        self,
        tokenizer: Tokenizer,
        asked: TurnRequest,
        thinking: Thinking,
        answer: Grammar | None,
        thought: ThoughtMarks = THINK_TAGS,
    ) -> None:
        self.thought = thought
        self.tokenizer, self.asked, self.thinking = tokenizer, asked, thinking
        self.rule = answer.start if answer else None  # of the structured answer
        self.grammar = answer or Grammar("tools")

    def build(
        self, functions: list[Json], calls: type[OutputParser] | None, one_call: bool
    ) -> Grammar | None:
        grammar, must_call = self.grammar, self.asked.must_call
        if must_call and self.rule:
            raise RequestError(
                f"a forced tool call cannot follow {grammar.param}: drop one", "tool_choice"
            )
        if not (must_call or self.rule or any(function.get("strict") for function in functions)):
            return None
        if self.asked.continue_final_message and (must_call or self.rule):
            raise RequestError(
                f"{grammar.param} cannot be enforced with continue_final_message: drop one",
                grammar.param,
            )
        answers = [self._answer(self.rule)] if self.rule else []
        if calls:
            self._define_calls(functions, calls, one_call)
            answers.append("calls")
            if not (must_call or self.rule):
                answers += self._free_answers(calls)
        grammar.start = f"{self._reasoning()} ({' | '.join(answers)})"
        return grammar

    def without_calls(self, calls: type[OutputParser]) -> Grammar:
        prose = self._text_without("NO_CALL", calls.call_pattern())
        self.grammar.start = f"{self._reasoning()} {self._answer(prose)}"
        return self.grammar

    def _answer(self, rule: str) -> str:
        return rule

    def _define_calls(
        self, functions: list[Json], calls: type[OutputParser], one_call: bool
    ) -> None:
        rules = [calls.call_rule(self.grammar, function, self._mark) for function in functions]
        opening = self._mark(calls.open) if calls.open else ""
        body = calls.calls_rule(rules, self._mark, one_call)
        self.grammar.rules += [f"calls: {opening} calls_body", f"calls_body: {body}"]

    def _free_answers(self, calls: type[OutputParser]) -> list[str]:
        """Any text in which no call starts, with or without calls after it."""
        prose = self._text_without("NO_CALL", calls.call_pattern())
        if not calls.open:
            return [prose]
        return [prose, f"{self._text_through(prose, calls.open, 'lead')} calls_body"]

    def _reasoning(self) -> str:
        if self.thinking is Thinking.OFF:
            return ""
        # The parser also takes a mark that is spelled out in other tokens.
        text = self._text_without("THOUGHT", f"(?s:.*{re.escape(self.thought.close)}.*)")
        thought = f'{self._text_through(text, self.thought.close, "thought")} "\\n\\n"?'
        return (
            thought
            if self.thinking is Thinking.STARTED
            else f"({self._mark(self.thought.open)} {thought})?"
        )

    def _text_without(self, name: str, pattern: str) -> str:
        escaped = pattern.replace("/", r"\/")
        self.grammar.rules.append(f"{name}: {ANY_TEXT} & ~/{escaped}/")
        return name

    def _text_through(self, text: str, mark: str, rule_name: str) -> str:
        """`text`, which cannot hold `mark`, and then `mark`."""
        is_text = self.tokenizer.backend.token_to_id(mark) is None
        self.grammar.rules.append(f"{rule_name}{'[lazy]' * is_text}: {text} {self._mark(mark)}")
        return rule_name

    def _mark(self, text: str) -> str:
        """A mark that is one added token must be given by id: llguidance sees no text in it."""
        find = self.tokenizer.backend.token_to_id
        if (token_id := find(text)) is not None:
            return f"<[{token_id}]>"
        parts = TOKEN_IN_MARK.split(text)  # words and tokens, in turn
        if len(parts) == 1 or None in map(find, parts[1::2]):
            return literal(text)
        spellers = cycle([literal, self._mark])
        return " ".join(spell(part) for part, spell in zip(parts, spellers, strict=False) if part)


class HarmonyGrammar(TurnGrammar):
    """The thought, the answer and a call are each a message, with a header."""

    def _answer(self, rule: str) -> str:
        if self.thinking is Thinking.OFF:  # the prompt ends within the answer
            return rule
        header = f"{self._mark(harmony.FINAL)} {harmony.json_type(self._mark)}"
        return f"{header} {self._mark(harmony.MESSAGE)} {rule}"

    def _free_answers(self, calls: type[OutputParser]) -> list[str]:
        prose = self._text_without("NO_CALL", calls.call_pattern())
        return [self._answer(prose), f"{self._message(harmony.COMMENTARY, 'preamble')} calls"]

    def _reasoning(self) -> str:
        is_off = self.thinking is Thinking.OFF
        return "" if is_off else f"({self._message(harmony.ANALYSIS, 'thought')})?"

    def _message(self, channel: str, name: str) -> str:
        """One that another follows."""
        text = self._text_without(name.upper(), harmony.HarmonyCalls.call_pattern())
        body = self._text_through(text, harmony.END, name)
        return f"{self._mark(channel + harmony.MESSAGE)} {body} {self._mark(harmony.ASSISTANT)}"
