"""From a conversation to a prompt, through the model's own chat template."""

import re
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from corelm.configs.chat import ChatConfig
from corelm.configs.errors import RequestError, first_line
from corelm.server.chat.conversation import Conversation
from corelm.server.chat.dialect import USER, Dialect
from corelm.server.chat.effort import EffortSpelling
from corelm.server.chat.messages import as_turn, refuse_new_attachments, with_tools_shown
from corelm.server.chat.outline import Outline
from corelm.server.chat.parsers.thought_marks import THINK_TAGS, ThoughtMarks
from corelm.server.chat.reshape import Repair, Turns, fewest_repairs, late_system_as_user, repaired
from corelm.server.chat.unreadable import whole_characters
from corelm.server.schema import Json
from corelm.server.text.control_tokens import ControlTokens
from corelm.server.text.jinja import RESERVED, apply_template
from corelm.server.text.tokenizer import TOKEN_BREAK, Tokenizer

TURN_MARK = re.compile(r"\s*(<[^<>\s]+>)")
# The assistant writes these itself, and a system message may show it how.
COMMON_MARKS = (*THINK_TAGS.tokens, "<tool_call>", "</tool_call>")
WRITERS_OF_MARKS = ("assistant", "system", "developer")


class ChatTemplate:
    """Safe to use from any thread."""

    def __init__(self, tokenizer: Tokenizer, settings: ChatConfig) -> None:
        self.tokenizer = tokenizer
        self._settings = settings
        template = settings.chat_template or tokenizer.chat_template
        self.dialect = dialect = Dialect.of(template, settings, self._probe)
        self._efforts = EffortSpelling(dialect, self._probe)
        self._control = ControlTokens(tokenizer, template)
        self._marks = {*COMMON_MARKS, *(dialect.calls.marks() if dialect.calls else ())}
        # Harmony's marks also start turns, so no message may hold them.
        self._thought = None if dialect.is_harmony else dialect.thought
        self._end = end = self._control.at_start(dialect.after_reply.lstrip())
        stated = dialect.calls.turn_ends if dialect.calls else ()
        ends = [name for name in stated if name in self._control.ids] or ([end] if end else [])
        self.end_token_ids = [self._control.ids[name] for name in ends]
        mark = TURN_MARK.match(dialect.after_reply)
        self.end_text = mark[1] if mark and not ends else ""

    def render(self, chat: Conversation) -> str:
        """For the tokenizer, in which only the template's own control tokens count as such."""
        if not self.dialect.template:
            raise RequestError(
                "this model has no chat template: use /v1/completions or --chat-template"
            )
        if chat.add_generation_prompt and chat.continue_final_message:
            raise RequestError("set add_generation_prompt or continue_final_message, not both")
        refuse_new_attachments(chat.messages)
        tools = [tool for tool in chat.tools if not tool.get("defer_loading")]
        tools = [*map(self.dialect.calls.tool_for_template, tools)] if self.dialect.calls else tools
        options, turns = self._variables(chat), [as_turn(m, self.dialect) for m in chat.messages]
        # A template would give a thought marks and spaces of its own, so it does not get one.
        last = turns[-1]["content"] if chat.continue_final_message else ""
        marks = self._thought
        is_thought = marks is not None and (marks.starts(last) or marks.is_open_after(last))
        is_thought = is_thought and len(turns) > 1 and "tool_calls" not in turns[-1]
        continues = chat.continue_final_message and not is_thought
        options["continue_final_message"] = continues
        options["add_generation_prompt"] = not continues and chat.add_generation_prompt is not False
        try:
            turns = [*map(self._escaped, turns)]
            thought = turns.pop()["content"] if is_thought else ""
            prompt = self._fit(turns, self._control.escape(tools), options)
            prompt = self._with_open_turn(prompt, options)
        except Exception as error:  # a template is a program, and may raise anything
            problem = first_line(error).replace(TOKEN_BREAK, "")
            raise RequestError(f"the chat template failed: {problem}", "messages") from error
        return whole_characters(_unopened(prompt, marks) + thought if marks and thought else prompt)

    def _variables(self, chat: Conversation) -> Json:
        variables = {
            **self._settings.default_chat_template_kwargs,
            **self._efforts.variables(chat.reasoning_effort),
            **self._control.escape(chat.chat_template_kwargs, self._marks),
        }
        if clash := sorted(RESERVED & variables.keys()):
            raise RequestError(
                f"chat_template_kwargs cannot set {clash[0]}", "chat_template_kwargs"
            )
        return variables

    def _escaped(self, turn: Json) -> Json:
        kept, escape, marks = self._marks_of(turn), self._control.escape, self._thought
        turn = {key: escape(value, kept if key == "content" else ()) for key, value in turn.items()}
        if marks and marks.is_part_of_text and (thought := turn.pop("reasoning_content", "")):
            turn["content"] = f"{marks.open}{thought}{marks.close}{turn['content']}"
        return turn

    def _marks_of(self, turn: Json) -> Collection[str]:
        """Those that stay tokens. A template may cut a reply at a thought that it only mentions."""
        if turn["role"] not in WRITERS_OF_MARKS:
            return ()
        if self._thought and (turn["role"] != "assistant" or self._thought.starts(turn["content"])):
            return {*self._marks, *self._thought.tokens}
        return self._marks

    def _with_open_turn(self, prompt: str, options: Json) -> str:
        """After a call with text beside it, Gemma 4's template ends the turn and opens no other."""
        if not (options["add_generation_prompt"] and self._end):
            return prompt
        history = _unopened(prompt, self._thought) if self._thought else prompt
        if not history.rstrip().endswith(self._end):
            return prompt
        closed = self._probe([USER], None, **options | {"add_generation_prompt": False})
        opened = self._probe([USER], None, **options)
        opening = opened.removeprefix(closed) if closed and opened.startswith(closed) else ""
        return history + opening if opening else prompt

    def _fit(self, turns: Turns, tools: list[Json], options: Json) -> str:
        """Renders the history as it is if the template shows all of it, and reshaped if not."""
        # A template may take one only in some places, and a later turn would then change it.
        turns = turns if self.dialect.shows_late_system else late_system_as_user(turns)
        outline = Outline(turns, tools)

        def render(turns: Turns, tools: list[Json], repairs: Sequence[Repair]) -> str:
            messages = repaired(with_tools_shown(turns, tools, self.dialect), repairs)
            as_result = {"role": self.dialect.result_role}
            messages = [turn | as_result if turn["role"] == "tool" else turn for turn in messages]
            shown = tools if tools and self.dialect.shows_tools else None
            return self._apply(messages, shown, **options)

        def whole_prompt(repairs: Sequence[Repair]) -> str:
            if not outline.is_all_in(render(outline.turns, outline.tools, repairs)):
                raise ValueError("it leaves out a message. Give another with --chat-template.")
            return render(turns, tools, repairs)

        attempt = partial(_or_nothing, whole_prompt)
        return attempt([]) or whole_prompt(fewest_repairs(self.dialect, lambda r: bool(attempt(r))))

    def _probe(self, messages: Turns, tools: list[Json] | None = None, **variables: Any) -> str:
        variables = {**self._settings.default_chat_template_kwargs, **variables}
        return _or_nothing(self._apply, messages, tools, **variables)

    def _apply(self, messages: Turns, tools: list[Json] | None, /, **options: Any) -> str:
        template = self._settings.chat_template
        return apply_template(self.tokenizer.spec, template, messages, tools, **options)


def _unopened(prompt: str, marks: ThoughtMarks) -> str:
    """Without the thought that it opens at its end, or the empty one."""
    return re.sub(rf"{re.escape(marks.open)}\s*({re.escape(marks.close)}\s*)?\Z", "", prompt)


def _or_nothing(render: Any, /, *args: Any, **options: Any) -> str:
    try:
        return str(render(*args, **options))
    except Exception:  # a template is a program, and may refuse in any way
        return ""
