"""The request fields that llama.cpp's clients send."""

from corelm.server.schema import Json

ALIASES = {"n_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
STRUCTURED = {"grammar": "grammar", "json_schema": "json"}  # their keys in structured_outputs
FIELDS = {*ALIASES, *STRUCTURED}


def translated(data: Json) -> Json:
    for theirs, ours in STRUCTURED.items():
        if data.get(theirs):
            raise ValueError(f'{theirs} belongs in structured_outputs, under the key "{ours}"')
    return data | {
        ours: data[theirs]
        for theirs, ours in ALIASES.items()
        if data.get(theirs) is not None and data.get(ours) is None
    }
