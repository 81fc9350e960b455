"""`suffix` on /v1/completions."""

from typing import TYPE_CHECKING

from corelm.configs.errors import RequestError
from corelm.server.api.http.service import Service
from corelm.server.schema import Json
from corelm.server.text.infill import Infill

if TYPE_CHECKING:
    from corelm.server.api.openai.completions import CompletionBody


def infill_fields(body: "CompletionBody", service: Service) -> Json:
    """What changes in the request once the suffix is a part of its prompt."""
    infill = Infill.of(service.tokenizer)
    prefix, *others = body.prompts
    if others or not isinstance(prefix, str) or body.echo or body.truncate_prompt_tokens:
        raise RequestError(
            "suffix takes one prompt as text, without echo or truncate_prompt_tokens", "suffix"
        )
    parts = (body.encode(service, text, False) for text in (prefix, body.suffix))
    prompt = infill.prompt(service.tokenizer.encode("", body.add_special_tokens), *parts)
    stops = [*(body.stop_token_ids or ()), *([] if body.ignore_eos else infill.ending_ids)]
    return {"prompt": prompt, "stop_token_ids": stops}
