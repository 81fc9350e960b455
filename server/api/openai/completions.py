"""POST /v1/completions."""

from collections.abc import Iterable
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import Field

from corelm.configs.errors import RequestError
from corelm.model.sampling.scores import Scores
from corelm.server.api.http.body_limits import MAX_VALUES
from corelm.server.api.http.service import MAX_CHOICES, ServiceArg
from corelm.server.api.openai.choices import ChoicesReply
from corelm.server.api.openai.fields import GenerationBody
from corelm.server.api.openai.infill import infill_fields
from corelm.server.engine.request import Event
from corelm.server.schema import Json, TokenIds

router = APIRouter()


class CompletionBody(GenerationBody):
    not_implemented = GenerationBody.not_implemented | dict.fromkeys(
        ["prompt_embeds", "thinking_token_budget"]
    )

    prompt: (
        str
        | TokenIds
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[TokenIds], Field(fail_fast=True)]
    )
    suffix: str | None = None
    max_tokens: int = 16
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        is_single = (
            not self.prompt or isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        )
        return [self.prompt] if is_single else list(self.prompt)


@router.post("/v1/completions")
def create_completion(body: CompletionBody, service: ServiceArg) -> Response:
    service.check_model(body.model)
    if body.suffix is not None:
        body = body.model_copy(update=infill_fields(body, service))
    if body.max_tokens == 0 and not body.echo:
        raise RequestError("max_tokens must be at least 1, unless echo is set", "max_tokens")
    if len(body.prompts) > MAX_CHOICES or not all(body.prompts):
        raise RequestError(f"send 1 to {MAX_CHOICES} prompts, none of them empty", "prompt")
    prompts, tokens = [], 0
    for prompt in body.prompts:
        is_text = isinstance(prompt, str)
        prompts.append(body.encode(service, prompt, body.add_special_tokens) if is_text else prompt)
        if (tokens := tokens + len(prompts[-1])) > MAX_VALUES:
            raise RequestError(f"prompts have at most {MAX_VALUES} tokens in all: split", "prompt")
    depths = [body.prompt_logprobs, body.logprobs if body.echo else None]
    request = body.engine_request(
        service,
        prompts,
        body.grammar(),
        max_tokens=body.max_tokens,
        logprobs=body.logprobs,
        prompt_logprobs=max((depth for depth in depths if depth is not None), default=None),
    )
    return CompletionReply(service, body, request)


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    asked: CompletionBody

    def chunk_choices(self, event: Event) -> Iterable[Json]:
        choice = self.whole_choice(event)
        has_news = choice["text"] or choice["logprobs"] or "token_ids" in choice
        return [choice] if has_news or event.finish_reason or event.choice not in self.begun else []

    def whole_choice(self, total: Event) -> Json:
        text, token_ids, is_first = total.text, total.token_ids, total.choice not in self.begun
        scores: list[Scores | None] = [*total.scores]
        if self.asked.echo and is_first:
            index = total.choice // self.request.params.n
            typed, prompt = self.asked.prompts[index], self.request.prompts[index]
            is_as_typed = isinstance(typed, str) and not self.asked.truncate_prompt_tokens
            text = (typed if is_as_typed else self.service.tokenizer.decode(prompt)) + text
            token_ids, scores = prompt + token_ids, [None, *total.prompt_scores, *scores]
        logprobs = None
        if (wanted := self.asked.logprobs) is not None:
            logprobs = self.logprobs.for_completion(total.choice, token_ids, scores, wanted)
        about_prompt = self.prompt_fields(total) if is_first else {}
        return self.common_fields(total) | {"text": text, "logprobs": logprobs} | about_prompt
