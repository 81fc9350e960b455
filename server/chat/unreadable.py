"""What stands in a prompt for a part of the history that the model cannot read.

A client sends its history again with every turn, so a refusal would end the conversation for good.
"""

from typing import Any, ClassVar

from pydantic import model_validator

from corelm.server.notices import log_once
from corelm.server.schema import Schema

NOUNS = {
    **dict.fromkeys(("image", "image_url", "input_image"), "an image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "a recording"),
    **dict.fromkeys(("document", "file", "input_file"), "a file"),
}


class Typed(Schema):
    """An item of a history. If its `type` is not known, its other fields may hold anything."""

    known_types: ClassVar[tuple[str, ...]]

    @model_validator(mode="before")
    @classmethod
    def _only_known_fields(cls, data: Any) -> Any:
        kind = data.get("type") if isinstance(data, dict) else None
        return {"type": kind} if isinstance(kind, str) and kind not in cls.known_types else data


def placeholder(kind: str) -> str:
    noun = NOUNS.get(kind) or f"content of the type {kind[:50]!r}"
    log_once(f"A conversation holds {noun}. The model reads only text, and is told what it lacks.")
    return f"[Left out here: {noun}. You can read only text.]"


def whole_characters(text: str) -> str:
    """A client that cuts a tool's output may leave half a surrogate pair. It becomes U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
