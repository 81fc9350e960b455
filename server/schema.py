"""The base of every pydantic model that reads a user's JSON."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field, StrictInt, model_validator

Json = dict[str, Any]
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]


class Schema(BaseModel):
    """As in vLLM, null means the default and unknown fields are ignored."""

    # Known fields that we lack are refused, unless they are empty or have the value given here.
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
