"""How conversations become prompts, and how replies are parsed. Each field is a flag of `serve`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from corelm.configs.flag import flag
from corelm.configs.flag_values import template_text


@dataclass(frozen=True, kw_only=True)
class ChatConfig:
    chat_template: str | None = flag(
        None, "or the template itself", type=template_text, metavar="FILE"
    )
    default_chat_template_kwargs: Mapping[str, Any] = flag({}, "variables for the template")
    reasoning_parser: str | None = flag(None, "default: by the template", metavar="NAME")
    tool_call_parser: str | None = flag(None, "default: by the template", metavar="NAME")
