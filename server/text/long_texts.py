"""Bounds the memory that encoding a huge text would take."""

from corelm.server.text.tokenizer import LONG_TEXT, Tokenizer

MOST_CHARACTERS_PER_TOKEN = 12  # on average; prose has about 5


def affordable_end(tokenizer: Tokenizer, text: str, tokens: int) -> str:
    """The whole text if it may fit in `tokens`, else an end of it that is still too long."""
    text = text[-max(tokens * MOST_CHARACTERS_PER_TOKEN, 4 * LONG_TEXT) :]
    start, count = len(text), 0
    while start > 0 and len(text) > LONG_TEXT and count < tokens * 1.1:  # cuts add a few
        start, end = max(0, start - LONG_TEXT), start
        count += len(tokenizer.encode(text[start:end], add_special_tokens=False))
    return text[start:] if count else text
