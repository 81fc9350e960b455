"""The request fields that completions and chat share. A null means the default."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, StrictInt, model_validator

from corelm.configs.errors import RequestError
from corelm.configs.sampling import StructuredOutputsParams

Json = dict[str, Any]
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]


class Body(BaseModel):
    """Unknown fields are ignored, as in vLLM. Known ones that we lack are refused."""

    # Each with the value at which it would change nothing, which passes; so do null and empty.
    not_implemented: ClassVar[dict[str, Any]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, neutral in cls.not_implemented.items():
            if data.get(name) not in (None, neutral, "", [], {}):
                raise ValueError(f"{name} is not implemented: leave it out")
        return {name: value for name, value in data.items() if value is not None}


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    definition: Json | None = Field(None, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Body):
    not_implemented = dict.fromkeys(["structural_tag", "whitespace_pattern"]) | {
        "disable_additional_properties": False
    }

    json_schema: str | Json | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    grammar: str | None = None


class GenerationBody(Body):
    not_implemented = (
        dict.fromkeys(["guided_choice", "guided_grammar", "guided_json", "guided_regex"])
        | dict.fromkeys(["kv_transfer_params", "logits_processors", "vllm_xargs"])
        | dict.fromkeys(["logprob_token_ids", "repetition_detection", "thinking_token_budget"])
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

    def structured_param(self) -> str:
        return "structured_outputs" if self.structured_outputs else "response_format"

    def structured_rule(self) -> StructuredOutputsParams | None:
        wanted = self.response_format
        if self.structured_outputs:
            if wanted.type != "text":
                raise RequestError("send response_format or structured_outputs, not both")
            return StructuredOutputsParams(**self.structured_outputs.model_dump(by_alias=True))
        if wanted.type != "json_schema":
            return StructuredOutputsParams(json_object=True) if wanted.type != "text" else None
        if not wanted.json_schema or wanted.json_schema.definition is None:
            raise RequestError(
                "response_format of type json_schema needs a schema", "response_format"
            )
        return StructuredOutputsParams(json=wanted.json_schema.definition)
