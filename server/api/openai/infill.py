"""`suffix` on /v1/completions."""

from typing import TYPE_CHECKING

from corelm.configs.errors import RequestError
from corelm.server.api.http.service import Service
from corelm.server.schema import Json
from corelm.server.text.infill import Infill

if TYPE_CHECKING:
    from corelm.server.api.openai.completions import CompletionBody

NOT_PLAIN = "suffix takes one prompt as text, without echo or truncate_prompt_tokens"
NO_TOKENS = (
    "suffix needs a tokenizer with tokens such as <|fim_prefix|>, and this model's has none: "
    "leave it out, or serve a model that fills in the middle"
)


def infill_fields(body: "CompletionBody", service: Service) -> Json:
    """What changes in the request once the suffix is a part of its prompt.

    An editor sends an empty suffix at the end of a file, but some clients send one with any prompt.
    """
    infill, (prefix, *others) = Infill.of(service.tokenizer), body.prompts
    is_plain = isinstance(prefix, str) and not (others or body.echo or body.truncate_prompt_tokens)
    if not (infill and is_plain):
        if body.suffix:
            raise RequestError(NOT_PLAIN if infill else NO_TOKENS, "suffix")
        return {}
    before, after = (body.encode(service, text, False) for text in (prefix, body.suffix or ""))
    endings = [] if body.ignore_eos else infill.ending_ids
    stops = {"stop_token_ids": [*(body.stop_token_ids or ()), *endings]}
    if not after and (infill.prefix_id in before or service.tokenizer.has_special(before)):
        return stops  # the client has given the prompt its form
    start = service.tokenizer.encode("", body.add_special_tokens)
    return stops | {"prompt": infill.prompt(start, before, after)}
