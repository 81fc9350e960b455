"""The request fields that llama.cpp's clients send."""

from typing import Any

from pydantic import model_validator

from corelm.server.schema import Schema

ALIASES = {"n_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
STRUCTURED = {"grammar": "grammar", "json_schema": "json"}  # their keys in structured_outputs
LIMITS = ("max_tokens", "max_completion_tokens")  # -1 is no limit
UNLIMITED = 2**62


class LlamaCppFields(Schema):
    @model_validator(mode="before")
    @classmethod
    def _in_our_words(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for theirs, ours in STRUCTURED.items():
            if data.get(theirs):
                raise ValueError(f'{theirs} belongs in structured_outputs, under the key "{ours}"')
        data = data | {
            ours: data[theirs]
            for theirs, ours in ALIASES.items()
            if data.get(theirs) is not None and data.get(ours) is None
        }
        return data | {name: UNLIMITED for name in LIMITS if data.get(name) == -1}
