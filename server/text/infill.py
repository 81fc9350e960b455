"""Fill in the middle: the prompt that asks for the text between a prefix and a suffix."""

from typing import NamedTuple

from corelm.server.text.tokenizer import Tokenizer

FORMS = ("<|{}|>", "<{}>")  # Qwen's and CodeGemma's; StarCoder's and Granite's
ENDINGS = (
    "endoftext",
    "fim_pad",
    "fim_prefix",
    "fim_suffix",
    "file_sep",
    "file_separator",
    "repo_name",
)


class Infill(NamedTuple):
    prefix_id: int
    suffix_id: int
    middle_id: int
    ending_ids: list[int]  # with which a model leaves the gap

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Infill | None":
        find = tokenizer.backend.token_to_id
        for form in FORMS:
            prefix, suffix, middle = (
                find(form.format(f"fim_{part}")) for part in ("prefix", "suffix", "middle")
            )
            if prefix is not None and suffix is not None and middle is not None:
                endings = (find(each.format(name)) for each in FORMS for name in ENDINGS)
                return cls(prefix, suffix, middle, [i for i in endings if i is not None])
        return None

    def prompt(self, start: list[int], prefix: list[int], suffix: list[int]) -> list[int]:
        return [*start, self.prefix_id, *prefix, self.suffix_id, *suffix, self.middle_id]
