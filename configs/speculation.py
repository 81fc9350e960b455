"""The settings of speculative decoding: --speculative-config, with vLLM's keys."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from corelm.configs.errors import StartError

EXAMPLE = '{"method": "ngram", "num_speculative_tokens": 5}'
MOST = 32  # the upper limit of each setting


@dataclass(frozen=True, kw_only=True)
class Speculation:
    num_speculative_tokens: int
    # The lengths of the matches that may start a draft.
    prompt_lookup_min: int
    prompt_lookup_max: int

    @classmethod
    def of(cls, raw: Mapping[str, Any]) -> "Speculation":
        given = {key: value for key, value in raw.items() if value is not None}
        methods = {str(given.pop(key)).lower() for key in ("method", "model") if key in given}
        if methods not in ({"ngram"}, {"[ngram]"}, {"ngram", "[ngram]"}):
            raise StartError(f"--speculative-config: only ngram is implemented: write {EXAMPLE}")
        for key, value in given.items():
            if key not in [field.name for field in fields(cls)]:
                raise StartError(f"--speculative-config: {key} is not implemented: leave it out")
            if type(value) is not int or not 1 <= value <= MOST:
                raise StartError(f"--speculative-config: {key} is a whole number from 1 to {MOST}")
        if "num_speculative_tokens" not in given:
            raise StartError(f"--speculative-config needs num_speculative_tokens: write {EXAMPLE}")
        longest = given.setdefault("prompt_lookup_max", max(5, given.get("prompt_lookup_min", 1)))
        if given.setdefault("prompt_lookup_min", min(2, longest)) > longest:
            raise StartError("--speculative-config: prompt_lookup_min is above prompt_lookup_max")
        return cls(**given)
