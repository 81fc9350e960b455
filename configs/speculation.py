"""The settings of speculative decoding: --speculative-config, with vLLM's keys."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from corelm.configs.errors import StartError

EXAMPLE = (
    '{"model": "DRAFT_MODEL"}, {"quantization": "int4"}, {"method": "mtp"} or {"method": "ngram"}'
)
MOST = 32  # the upper limit of each number
NUMBERS = ("num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max")
LOOKUP_NAMES = ("ngram", "[ngram]")
HEAD_NAME = re.compile(r"(\w+_)?mtp")  # vLLM takes any family's, such as qwen3_next_mtp, for mtp


@dataclass(frozen=True, kw_only=True)
class Speculation:
    # Without `model`, the drafter is the served model's own head, or else a quantized copy of it.
    is_head: bool = False  # it guesses from the served model's hidden states
    model: str | None = None
    quantization: str | None = None
    revision: str | None = None
    num_speculative_tokens: int = 10  # a cap
    # The lengths of the matches that may start a draft.
    prompt_lookup_min: int
    prompt_lookup_max: int

    @property
    def has_model(self) -> bool:
        return bool(self.is_head or self.model or self.quantization)

    @classmethod
    def of(cls, raw: Mapping[str, Any]) -> "Speculation":
        given = {key.replace("-", "_"): value for key, value in raw.items() if value is not None}
        method = str(given.pop("method", "")).lower()
        if str(given.get("model")).lower() in LOOKUP_NAMES:
            method = method or given["model"].lower()
            del given["model"]
        for key, value in given.items():
            _check(key, value)
        is_head = bool(HEAD_NAME.fullmatch(method))
        has_model = is_head or bool(given.keys() & {"model", "quantization"})
        if not is_head and method not in ("", "draft_model", *LOOKUP_NAMES):
            raise _error(f"the method {method} is not implemented: write {EXAMPLE}")
        if has_model == (method in LOOKUP_NAMES):
            raise _error(f"name one drafter, as in {EXAMPLE}")
        if "revision" in given and "model" not in given:
            raise _error("revision is the draft model's, so it needs model")
        if "quantization" in given:
            given["quantization"] = given["quantization"].lower()
        longest = given.setdefault("prompt_lookup_max", max(5, given.get("prompt_lookup_min", 1)))
        # A short match is less accurate than a draft model, so the minimum is higher with one.
        if given.setdefault("prompt_lookup_min", min(4 if has_model else 2, longest)) > longest:
            raise _error("prompt_lookup_min is above prompt_lookup_max")
        return cls(is_head=is_head, **given)


def _check(key: str, value: Any) -> None:
    if key in NUMBERS:
        if type(value) is not int or not 1 <= value <= MOST:
            raise _error(f"{key} is a whole number from 1 to {MOST}")
    elif key not in ("model", "quantization", "revision"):
        raise _error(f"{key} is not implemented: leave it out")
    elif not (value and isinstance(value, str)):
        raise _error(f"{key} is a name, not {value!r}")


def _error(problem: str) -> StartError:
    return StartError(f"--speculative-config: {problem}")
