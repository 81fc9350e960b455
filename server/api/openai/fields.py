"""The request fields that completions and chat share."""

from dataclasses import fields
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from corelm.configs.sampling import SamplingParams
from corelm.server.api.http.service import Service
from corelm.server.api.openai.llama_cpp import LlamaCppFields
from corelm.server.api.openai.structured import ResponseFormat, StructuredOutputs, answer_grammar
from corelm.server.engine.request import EngineRequest
from corelm.server.schema import Schema, TokenIds
from corelm.server.text.grammar import Grammar
from corelm.server.text.reply_form import PLAIN_TEXT, ReplyForm


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(LlamaCppFields):
    not_implemented = (
        dict.fromkeys(["guided_choice", "guided_grammar", "guided_json", "guided_regex"])
        | dict.fromkeys(["kv_transfer_params", "logits_processors", "vllm_xargs"])
        | dict.fromkeys(["logprob_token_ids", "repetition_detection"])
        | {"best_of": 1, "length_penalty": 1, "priority": 0, "use_beam_search": False}
        | {"spaces_between_special_tokens": True, "truncation_side": "left"}
    )

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    request_id: str | None = None
    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | Annotated[list[str], Field(fail_fast=True)] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    min_tokens: int | None = None
    stop_token_ids: TokenIds | None = None
    allowed_token_ids: TokenIds | None = None
    bad_words: Annotated[list[str], Field(fail_fast=True)] | None = None
    logit_bias: dict[int, float] | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None

    @model_validator(mode="after")
    def _options_fit_the_stream(self) -> Self:
        if self.stream_options and not self.stream:
            raise ValueError("stream_options needs stream: true")
        if self.prompt_logprobs and self.stream:
            raise ValueError("prompt_logprobs above 0 needs stream: false")
        return self

    def grammar(self) -> Grammar | None:
        """The grammar of the answer, if the request asks for structured output."""
        if self.structured_outputs or self.response_format.type != "text":
            return answer_grammar(self.response_format, self.structured_outputs)
        return None

    def encode(self, service: Service, text: str, add_special_tokens: bool) -> list[int]:
        return service.encode(text, add_special_tokens, bool(self.truncate_prompt_tokens))

    def engine_request(
        self,
        service: Service,
        prompts: list[list[int]],
        grammar: Grammar | None,
        form: ReplyForm = PLAIN_TEXT,
        **chosen: Any,
    ) -> EngineRequest:
        """`chosen` holds the fields of SamplingParams that the route works out itself."""
        given = {name: getattr(self, name) for name in SAMPLING_FIELDS} | chosen
        return service.request(prompts, given, grammar, self.cache_salt, form)


SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)} & {*GenerationBody.model_fields}
SAMPLING_FIELDS.remove("structured_outputs")  # the grammar holds it
