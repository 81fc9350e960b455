"""What a chat template tells the engine about a reply."""

from collections.abc import Sequence
from typing import NamedTuple


class ThoughtLimit(NamedTuple):
    tokens: int
    opening: str  # empty if the prompt has opened the thought
    closing: str


class ReplyForm(NamedTuple):
    marks: Sequence[str] = ()  # that a parser must see, even where they are special tokens
    end_token_ids: Sequence[int] = ()  # that end a turn, beside the model's own stop tokens
    thought_limit: ThoughtLimit | None = None
    end_text: str = ""  # that ends a turn, where the template's mark for it is no token


PLAIN_TEXT = ReplyForm()
