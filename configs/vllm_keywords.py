"""Lets a class of ours take those of vLLM's keywords that it does not implement."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from corelm.configs.errors import RequestError

Class = TypeVar("Class", bound=type)

# Each with the values that change nothing. None always does.
SAMPLING: dict[str, list[Any]] = {
    "best_of": [1],
    "detokenize": [True, False],  # without text, a script reads only the token ids
    "skip_clone": [True, False],
    "spaces_between_special_tokens": [True],
    "flat_logprobs": [False],
    "skip_reading_prefix_cache": [True, False],  # the cache changes no result
    "extra_args": [{}],
    "logits_processors": [[]],
    "guided_decoding": [],
    "logprob_token_ids": [],
    "output_kind": [],
    "repetition_detection": [],
    "thinking_token_budget": [],
    "watermarking": [False],
}
STRUCTURE: dict[str, list[Any]] = {
    "disable_any_whitespace": [True, False],
    "disable_additional_properties": [False],
    "structural_tag": [],
    "whitespace_pattern": [],
}


def also_takes(harmless: dict[str, list[Any]]) -> Callable[[Class], Class]:
    def extend(own: Any) -> Any:
        construct = own.__init__

        @wraps(construct)
        def review(self: Any, **keywords: Any) -> None:
            for name in keywords.keys() & harmless.keys():
                if keywords.pop(name) not in (None, *harmless[name]):
                    raise RequestError(f"{name} is not implemented: leave it out", name)
            construct(self, **keywords)

        own.__init__ = review
        return own

    return extend
