"""The grammar of one turn: its reasoning, then a structured answer or tool calls."""

import re

from corelm.configs.errors import RequestError
from corelm.server.chat.conversation import TurnRequest
from corelm.server.chat.parsers.base import THINK_CLOSE, THINK_OPEN, OutputParser, Thinking
from corelm.server.schema import Json
from corelm.server.text.grammar import ANY_TEXT, Grammar, literal
from corelm.server.text.tokenizer import Tokenizer


class TurnGrammar:
    def __init__(
        self, tokenizer: Tokenizer, asked: TurnRequest, thinking: Thinking, answer: Grammar | None
    ) -> None:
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
        answers = [self.rule] if self.rule else []
        if calls:
            self._define_calls(functions, calls, one_call)
            answers.append("calls")
            if not (must_call or self.rule):
                answers += self._free_answers(calls)
        grammar.start = f"{self._reasoning()} ({' | '.join(answers)})"
        return grammar

    def without_calls(self, calls: type[OutputParser]) -> Grammar:
        prose = self._text_without("NO_CALL", calls.call_pattern())
        self.grammar.start = f"{self._reasoning()} {prose}"
        return self.grammar

    def _define_calls(
        self, functions: list[Json], calls: type[OutputParser], one_call: bool
    ) -> None:
        rules = [calls.call_rule(self.grammar, function) for function in functions]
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
        text = self._text_without("THOUGHT", f"(?s:.*{re.escape(THINK_CLOSE)}.*)")
        thought = f'{self._text_through(text, THINK_CLOSE, "thought")} "\\n\\n"'
        return (
            thought
            if self.thinking is Thinking.STARTED
            else f"({self._mark(THINK_OPEN)} {thought})?"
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
        token_id = self.tokenizer.backend.token_to_id(text)
        return literal(text) if token_id is None else f"<[{token_id}]>"
