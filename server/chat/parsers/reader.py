"""Reads a text that is still arriving, as if all of it were there."""

from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")
# A step that yields whenever it needs more text, and then returns a T. Run it with `yield from`.
Reading = Generator[None, None, T]

SPACE = " \t\r\n"


class Reader:
    """It waits instead of guessing, so no result depends on how the text is split."""

    def __init__(self) -> None:
        self.characters: list[str] = []
        self.at = 0  # the place of the next character; set it to go back
        self.has_ended = False
        self.is_cut = False  # True if it was not the model that ended it

    def text(self, start: int, end: int | None = None) -> str:
        return "".join(self.characters[start : self.at if end is None else end])

    def peek(self, ahead: int = 0) -> Reading[str]:
        """A coming character, or "" past the end."""
        while self.at + ahead >= len(self.characters):
            if self.has_ended:
                return ""
            yield
        return self.characters[self.at + ahead]

    def sees(self, *words: str) -> Reading[str]:
        """The first of `words` that comes next, or ""."""
        for word in filter(None, words):
            for ahead, character in enumerate(word):
                if (yield from self.peek(ahead)) != character:
                    break
            else:
                return word
        return ""

    def sees_end(self) -> Reading[bool]:
        """Whether the model ends its turn here."""
        return not (yield from self.peek()) and not self.is_cut

    def take(self, *words: str) -> Reading[str]:
        word = yield from self.sees(*words)
        self.at += len(word)
        return word

    def take_all(self, characters: str) -> Reading[str]:
        start = self.at
        while (coming := (yield from self.peek())) and coming in characters:
            self.at += 1
        return self.text(start)

    def take_until(self, characters: str) -> Reading[str]:
        start = self.at
        while (coming := (yield from self.peek())) and coming not in characters:
            self.at += 1
        return self.text(start)

    def take_run(self, stops: str) -> str:
        """One character, and those that have arrived after it, up to any of `stops`."""
        start, arrived = self.at, len(self.characters)
        self.at = min(start + 1, arrived)
        while self.at < arrived and self.characters[self.at] not in stops:
            self.at += 1
        return self.text(start)

    def take_to(self, *marks: str) -> Reading[str]:
        """All before the first of `marks`, or before the end."""
        start, firsts = self.at, "".join(mark[:1] for mark in marks)
        while (yield from self.peek()) and not (yield from self.sees(*marks)):
            self.take_run(firsts)
        return self.text(start)
