"""Anthropic's messages and their blocks, as the messages of a chat."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import Field

from corelm.server.chat.unreadable import Typed, placeholder
from corelm.server.schema import Json, Schema

Functions = Mapping[str, Json]  # the request's tools, by name
REMINDER = "<system-reminder>"
TEXT_TYPES = ("text", "document", "search_result", "tool_reference", "compaction")


class Block(Typed):
    """It has the fields of every known type."""

    known_types = (*TEXT_TYPES, "thinking", "redacted_thinking", "tool_use", "tool_result")

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = Field(default_factory=dict)
    tool_use_id: str = ""
    tool_name: str = ""
    content: "str | list[Block] | Json" = ""
    source: Any = None
    is_error: bool = False

    def as_text(self, functions: Functions) -> str | None:
        """None if it has none."""
        source = self.source if isinstance(self.source, dict) else {}
        match self.type:
            case "text":
                return self.text
            case "tool_reference" if self.tool_name in functions:
                shown = json.dumps(functions[self.tool_name], ensure_ascii=False)
                return f"You can now call this tool: {shown}"
            case "tool_reference":
                return f"The tool {self.tool_name} is no longer available."
            case "document" if source.get("type") == "text":
                return str(source.get("data", ""))
            case "document" if source.get("type") == "content":
                inner = Block.model_validate({"type": "text", "content": source.get("content")})
                return joined_text(inner.content, functions)
            case "search_result" | "compaction":
                return joined_text(self.content, functions)
        return None


class Message(Schema):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]

    def as_chat(self, functions: Functions) -> list[Json]:
        """Each tool result is a message of its own there."""
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]
        results, others, calls, thoughts = [], [], [], []
        for block in self.content:
            if block.type == "tool_result":
                text = "Error: " * block.is_error + joined_text(block.content, functions)
                results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": text})
            elif block.type == "tool_use":
                given = block.input if isinstance(block.input, dict | str) else {}
                calls.append({"id": block.id, "function": {"name": block.name, "arguments": given}})
            elif block.type in ("thinking", "redacted_thinking"):
                thoughts.append(block.thinking)
            else:
                others.append(block)
        unreadable = [b.type for b in _latest_turn(others) if b.as_text(functions) is None]
        content = joined_text(others, functions)
        own = {"role": self.role, "content": content, "tool_calls": calls, "unreadable": unreadable}
        return results + [own | {"reasoning": "\n".join(thoughts)}] * bool(others or not results)


def _latest_turn(blocks: list[Block]) -> list[Block]:
    """Claude Code adds the user's next words to a message that was refused. So if it has several
    texts of the user's own, the turn is taken to start at the last."""
    own = [n for n, b in enumerate(blocks) if b.type == "text" and not b.text.startswith(REMINDER)]
    return blocks[own[-1] :] if len(own) > 1 else blocks


def joined_text(content: str | Sequence[Block] | Json, functions: Functions) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, dict):
        return json.dumps(content, ensure_ascii=False)
    texts = ((block.as_text(functions), block.type) for block in content)
    return "\n\n".join(placeholder(kind) if text is None else text for text, kind in texts)
