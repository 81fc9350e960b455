"""How one request samples and when it stops."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass

from corelm.configs.errors import RequestError
from corelm.configs.structured_outputs import StructuredOutputsParams
from corelm.configs.vllm_keywords import SAMPLING, also_takes

MAX_N = 128
MAX_BAD_WORDS = 256
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
GREEDY_BELOW = 1e-5  # a lower temperature means greedy sampling

WHOLE_RANGES = {
    "n": (1, MAX_N),
    "top_k": (-1, math.inf),
    "seed": (-(2**63), 2**64 - 1),
    "max_tokens": (0, math.inf),
    "min_tokens": (0, math.inf),
    "truncate_prompt_tokens": (-1, math.inf),
    "logprobs": (0, math.inf),
    "prompt_logprobs": (0, math.inf),
}
REAL_RANGES = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (1e-6, 1e6),
}
OPTIONAL = ("seed", "max_tokens", "logprobs", "prompt_logprobs", "truncate_prompt_tokens")


@also_takes(SAMPLING)
@dataclass(kw_only=True, unsafe_hash=True)  # scripts for vLLM set fields afterwards
class SamplingParams:
    """vLLM's names and defaults. `max_tokens=None` fills the context; `top_k` 0 or -1 is off."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    truncate_prompt_tokens: int | None = None  # keeps the prompt's end; -1 keeps as much as fits

    def __post_init__(self) -> None:
        if isinstance(self.structured_outputs, Mapping):
            self.structured_outputs = StructuredOutputsParams(**self.structured_outputs)
        for name, (low, high) in (WHOLE_RANGES | REAL_RANGES).items():
            value, whole = getattr(self, name), name in WHOLE_RANGES
            if value is None and name in OPTIONAL:
                continue
            if not isinstance(value, int if whole else int | float) or not low <= value <= high:
                kind = "a whole number" if whole else "a number"
                span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
                raise RequestError(f"{name} must be {kind} {span}, not {value!r}", name)
        if self.top_p == 0:
            raise RequestError(
                "top_p must be above 0; for greedy output set temperature 0", "top_p"
            )
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError("min_tokens must not exceed max_tokens", "min_tokens")
        _check_texts("stop", self.stop_strings, MAX_STOPS, "strings")
        _check_texts("bad_words", self.bad_words or (), MAX_BAD_WORDS, "texts")
        if not all(-100 <= bias <= 100 for bias in (self.logit_bias or {}).values()):
            raise RequestError("logit_bias takes values from -100 to 100", "logit_bias")
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise RequestError("allowed_token_ids must hold at least one id", "allowed_token_ids")
        if self.truncate_prompt_tokens == 0:
            raise RequestError(
                "truncate_prompt_tokens must be -1 or at least 1", "truncate_prompt_tokens"
            )

    def clone(self) -> "SamplingParams":
        return deepcopy(self)

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or ()

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW


def _check_texts(name: str, texts: Sequence[str], most: int, noun: str) -> None:
    is_list = not isinstance(texts, str) and len(texts) <= most
    if not is_list or not all(isinstance(t, str) and 0 < len(t) <= MAX_STOP_LENGTH for t in texts):
        raise RequestError(
            f"{name} takes up to {most} {noun} of 1 to {MAX_STOP_LENGTH} characters", name
        )
