"""The structure that one request's output must have."""

from dataclasses import dataclass
from typing import Any

from corelm.configs.errors import RequestError
from corelm.configs.vllm_keywords import STRUCTURE, also_takes


@also_takes(STRUCTURE)
@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Exactly one rule that the reply must follow. `grammar` is Lark or GBNF."""

    json: str | dict[str, Any] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None

    def __post_init__(self) -> None:
        given = [value for value in vars(self).values() if value is not None and value is not False]
        if len(given) != 1 or self.choice == []:
            raise RequestError(
                "structured_outputs takes one of json, json_object, regex, grammar "
                "and a choice that is not empty",
                "structured_outputs",
            )
