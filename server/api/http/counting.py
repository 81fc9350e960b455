"""For the routes that count tokens, whose texts need not fit the context."""

from corelm.configs.errors import RequestError
from corelm.server.engine.validation import RequestValidator
from corelm.server.text.long_texts import affordable_end

MOST_COUNTED_TOKENS = 1 << 17  # or the context, if that is longer


def encode_any_length(
    validator: RequestValidator, text: str, add_special_tokens: bool
) -> list[int]:
    most = max(validator.max_len, MOST_COUNTED_TOKENS)
    if affordable_end(validator.tokenizer, text, most) != text:
        raise RequestError(f"send at most about {most} tokens at a time", "prompt")
    return validator.tokenizer.encode(text, add_special_tokens)
