"""The ways in which models set their reasoning apart."""

from typing import NamedTuple


class ThoughtMarks(NamedTuple):
    open: str
    close: str
    tokens: tuple[str, ...]  # those in the marks that may be special
    may_recur: bool = False  # a thought may start anywhere, even after the prompt has closed one
    is_part_of_text: bool = False  # its template has no field for an earlier thought

    def starts(self, text: str) -> bool:
        return text.lstrip().startswith(self.open)

    def is_open_after(self, text: str) -> bool:
        return text.rfind(self.open) > text.rfind(self.close)


THINK_TAGS = ThoughtMarks("<think>", "</think>", ("<think>", "</think>"))
MISTRAL_THOUGHT = ThoughtMarks("[THINK]", "[/THINK]", ("[THINK]", "[/THINK]"), is_part_of_text=True)
GEMMA_THOUGHT = ThoughtMarks(
    "<|channel>thought", "<channel|>", ("<|channel>", "<channel|>"), may_recur=True
)
