"""How single tokens read, for log-probabilities."""

import re
from functools import cached_property

from corelm.server.text.tokenizer import Tokenizer

# Byte-level BPE spells a visible byte as its Latin-1 character, and the others from U+0100 on.
VISIBLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
BYTE_OF = {chr(byte): byte for byte in VISIBLE}
BYTE_OF |= {chr(256 + i): byte for i, byte in enumerate(sorted({*range(256)} - VISIBLE))}


class Spelling:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def token_text(self, token_id: int) -> str:
        """A token as it reads in the middle of a text, with its leading space."""
        anchor, anchor_text = self._anchor
        return self.tokenizer.decode([*anchor, token_id]).removeprefix(anchor_text)

    def token_bytes(self, token_id: int) -> bytes:
        """The same, also for a token that holds only a part of a character."""
        if "\ufffd" not in (text := self.token_text(token_id)):
            return text.encode()
        name = self.tokenizer.backend.id_to_token(token_id) or ""
        if byte := re.fullmatch(r"<0x(\w\w)>", name):
            return bytes.fromhex(byte[1])
        return bytes(map(BYTE_OF.__getitem__, name)) if {*name} <= BYTE_OF.keys() else text.encode()

    @cached_property
    def _anchor(self) -> tuple[list[int], str]:
        anchor = self.tokenizer.encode("a", add_special_tokens=False)
        return anchor, self.tokenizer.decode(anchor)
