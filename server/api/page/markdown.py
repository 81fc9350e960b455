"""Turns a model's reply into HTML that is safe to show: CommonMark, with tables."""

import re
import time
from collections.abc import Sequence
from html import escape

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline, emphasis
from markdown_it.token import Token

from corelm.configs.errors import RequestError

MAX_CHARACTERS = 100_000
MAX_CPU_SECONDS = 2
MAX_NESTING = 50  # at 100, the parser would drop the rest of the text
MAX_LINK_CHARACTERS = 10 * MAX_CHARACTERS  # each use of a reference repeats its address

OPERAND = "0-9A-Za-z\u0391-\u03c9"  # Latin and Greek. Chinese has emphasis between letters.
OPERATOR = re.compile(rf"(?<=[{OPERAND})\]])\*\*?(?=([{OPERAND}(]))")


def to_html(text: str) -> str:
    env = {"deadline": time.thread_time() + MAX_CPU_SECONDS}
    blocks = _parser.parse(text, env)
    attributes = (span.attrs.values() for block in blocks for span in block.children or ())
    if sum(len(str(value)) for values in attributes for value in values) > MAX_LINK_CHARACTERS:
        raise _too_complex()
    return _parser.renderer.render(blocks, _parser.options, env)


def _too_complex() -> RequestError:
    return RequestError("this text is too complex to format: show it as it is", "text")


def _check_limits(state: StateBlock | StateInline, *_: object) -> bool:
    """A rule that never matches. The parser tries it at each block, table row and span."""
    is_too_deep = isinstance(state, StateBlock) and state.level > MAX_NESTING
    if is_too_deep or time.thread_time() > state.env["deadline"]:
        raise _too_complex()
    return False


def _operator(state: StateInline, silent: bool) -> bool:
    """The stars of `a*b` and `x**2` open no emphasis. They may close one, as in `**S**mart`."""
    operator, first = OPERATOR.match(state.src, state.pos), len(state.delimiters)
    if not (operator and emphasis.tokenize(state, silent)):
        return False
    for star in state.delimiters[first:]:
        star.open = False
        star.close = star.close and not operator[1].isdigit()
    return True


def _fence(_: RendererHTML, tokens: Sequence[Token], index: int, *__: object) -> str:
    """Keeps the whole opening line, since a model may write code there."""
    info, code = escape(tokens[index].info.strip()), escape(tokens[index].content)
    return f'<pre><code data-info="{info}">{code}</code></pre>'


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


_parser = _Parser("js-default", {"html": False, "breaks": True}).disable(["image", "strikethrough"])
_parser.block.ruler.before("table", "limits", _check_limits, {"alt": ["paragraph", "blockquote"]})
_parser.inline.ruler.before("text", "limits", _check_limits)
_parser.inline.ruler.before("emphasis", "operator", _operator)
_parser.add_render_rule("fence", _fence)
