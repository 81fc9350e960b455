"""Reads JSON as models write it, and writes it out valid. What was valid stays as it was.

It mends only what has one meaning: control characters and stray backslashes in strings, Python's
literals, a comma before a closing bracket, and brackets that are missing at the very end.
"""

import json
import re
import string
from collections.abc import Callable, Sequence

from corelm.server.chat.parsers.reader import SPACE, Reader, Reading

MAX_DEPTH = 200
WORDS = {"True": "true", "False": "false", "None": "null"}
SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
WORD_CHARACTERS = string.ascii_letters + string.digits + "+-."
CLOSERS = {"{": "}", "[": "]", "(": ")"}
CONTROL_ESCAPE = re.compile(r"\\[bfnrt]")
CODE_LENGTHS = {"u": 4, "x": 2, "U": 8}


class BrokenError(Exception):
    pass


def escaped(text: str) -> str:
    """Text as it stands within a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def mended(text: str) -> str | None:
    """Valid JSON, if the whole of `text` is one value with all of its brackets."""
    reader = Reader()
    reader.characters, reader.has_ended, reader.is_cut = [*text.strip(SPACE)], True, True
    parts: list[str] = []
    try:
        next(LooseJson(reader, parts.append).read())
    except StopIteration as result:  # it never waits for a text that has ended
        if result.value and reader.at == len(reader.characters):
            return "".join(parts)
    return None


def is_loadable(valid: str) -> bool:
    """False for JSON with a number that Python cannot hold, such as 1e999."""
    try:
        json.dumps(json.loads(valid), allow_nan=False)
    except ValueError:
        return False
    return True


class LooseJson:
    quotes: tuple[str, ...] = ('"', "'")
    is_python = False  # whether a string in double quotes may have Python's escapes too

    def __init__(self, reader: Reader, write: Callable[[str], None], ends: Sequence[str] = ()):
        """Open brackets are closed at any of `ends`, and where the model ends its turn."""
        self._reader, self._write, self._ends = reader, write, ends
        self._written_to = reader.at

    def read(self) -> Reading[bool]:
        """One value. If it is broken or cut off, the reader stays after what has been written."""
        try:
            yield from self._value(0)
        except BrokenError:
            self._reader.at = self._written_to
            return False
        return True

    def _put(self, text: str) -> None:
        self._written_to = self._reader.at
        self._write(text)

    def _value(self, depth: int) -> Reading[None]:
        reader = self._reader
        if depth < MAX_DEPTH and (opener := (yield from reader.take(*CLOSERS))):
            yield from self._container(opener, depth + 1)
        elif (yield from reader.sees(*self.quotes)):
            yield from self._string()
        else:
            word = yield from reader.take_all(WORD_CHARACTERS)
            if not SCALAR.fullmatch(word := WORDS.get(word, word)):
                raise BrokenError
            self._put(word)

    def _container(self, opener: str, depth: int) -> Reading[None]:
        reader, closer = self._reader, CLOSERS[opener]
        opening, closing = ("{", "}") if opener == "{" else ("[", "]")
        self._put(opening)
        comma, is_tuple = "", opener == "("  # a comma waits until we know that an item follows
        while True:
            space = yield from reader.take_all(SPACE)
            if (yield from reader.take(closer)):
                return self._put(space + closing)
            self._put(comma + space)
            if opener == "{":
                yield from self._key()
            yield from self._value(depth)
            space = yield from reader.take_all(SPACE)
            if (yield from reader.take(",")):
                comma = space + ","
            elif is_tuple and not comma:
                raise BrokenError
            elif (yield from reader.take(closer)):
                return self._put(space + closing)
            elif (yield from reader.sees(*self._ends)) or (yield from reader.sees_end()):
                return self._put(closing)
            else:
                raise BrokenError

    def _key(self) -> Reading[None]:
        yield from self._name()
        before = yield from self._reader.take_all(SPACE)
        if not (yield from self._reader.take(":")):
            raise BrokenError
        after = yield from self._reader.take_all(SPACE)
        self._put(f"{before}:{after}")

    def _name(self) -> Reading[None]:
        yield from self._string()

    def _string(self) -> Reading[None]:
        reader = self._reader
        if not (quote := (yield from reader.take(*self.quotes))):
            raise BrokenError
        self._put('"')
        is_raw, quote = quote[0] == "r", quote.removeprefix("r")
        start, may_mend = reader.at, False
        while not (yield from reader.take(quote)):
            if not (coming := (yield from reader.peek())):
                raise BrokenError
            if coming != "\\":
                self._put(escaped(reader.take_run(quote + "\\")))
            elif is_raw:
                self._put(escaped((yield from reader.take("\\\\", f"\\{quote[0]}", "\\"))))
            else:
                escape = yield from self._escape(is_json=quote == '"')
                if not may_mend and (yield from self._is_bad_escape(quote)):
                    if (yield from self._has_control_escape(start, quote)):
                        raise BrokenError
                    may_mend = True
                self._put(escape)
        self._put('"')

    def _is_bad_escape(self, quote: str) -> Reading[bool]:
        """The one just read. Python allows a stray backslash, unless it starts a code."""
        is_stray = self._reader.at == self._written_to + 1
        return is_stray and (quote == '"' or bool((yield from self._reader.sees(*CODE_LENGTHS))))

    def _has_control_escape(self, start: int, quote: str) -> Reading[bool]:
        r"""Beside a stray backslash it has two meanings: "C:\Users\tom" may not hold a tab."""
        reader, at = self._reader, self._reader.at
        while (yield from reader.peek()) and not (yield from reader.sees(quote)):
            if not (yield from reader.take("\\\\", f"\\{quote[0]}")):
                reader.at += 1
        text, reader.at = reader.text(start), at
        return bool(CONTROL_ESCAPE.search(text.replace("\\\\", "")))

    def _escape(self, is_json: bool) -> Reading[str]:
        reader, start = self._reader, self._reader.at
        if not (letter := (yield from reader.peek(1))):
            raise BrokenError
        if letter in "\"\\bfnrt'" or (letter == "/" and is_json):
            reader.at += 2
            return "'" if letter == "'" else reader.text(start)
        if letter == "u" or ((self.is_python or not is_json) and letter in CODE_LENGTHS):
            end = 2 + CODE_LENGTHS[letter]
            yield from reader.peek(end - 1)
            digits = reader.text(start + 2, start + end)
            if re.fullmatch(f"[0-9a-fA-F]{{{end - 2}}}", digits) and int(digits, 16) <= 0x10FFFF:
                reader.at += end
                return reader.text(start) if letter == "u" else escaped(chr(int(digits, 16)))
        reader.at += 1
        return "\\\\"
