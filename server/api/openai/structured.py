"""The two fields that ask for structured output: response_format and structured_outputs."""

from typing import Annotated, Literal

from pydantic import Field

from corelm.configs.errors import RequestError
from corelm.configs.structured_outputs import StructuredOutputsParams
from corelm.server.schema import Json, Schema
from corelm.server.text.grammar import Grammar


class JsonSchema(Schema):
    definition: Json | None = Field(None, alias="schema")


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Schema):
    not_implemented = dict.fromkeys(["structural_tag", "whitespace_pattern"]) | {
        "disable_additional_properties": False
    }

    json_schema: str | Json | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    grammar: str | None = None


def answer_grammar(wanted: ResponseFormat, outputs: StructuredOutputs | None) -> Grammar:
    """For a request that sets one of the two fields."""
    if outputs and wanted.type != "text":
        raise RequestError("send response_format or structured_outputs, not both")
    if outputs:
        rule = StructuredOutputsParams(**outputs.model_dump(by_alias=True))
    elif wanted.type == "json_object":
        rule = StructuredOutputsParams(json_object=True)
    elif wanted.json_schema and wanted.json_schema.definition is not None:
        rule = StructuredOutputsParams(json=wanted.json_schema.definition)
    else:
        raise RequestError("response_format of type json_schema needs a schema", "response_format")
    return Grammar.of(rule, "structured_outputs" if outputs else "response_format")
