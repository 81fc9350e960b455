"""Renders a chat template as transformers' apply_chat_template does, without its tokenizer."""

from collections.abc import Sequence
from typing import Any

from corelm.server.schema import Json
from corelm.server.text.tokenizer_spec import TokenizerSpec

# The keywords of transformers' own, which are no variables of a template.
RESERVED = frozenset(
    """self messages conversation conversations tools documents chat_template add_generation_prompt
    continue_final_message tokenize sanitize_control_tokens padding truncation max_length
    return_tensors return_dict return_assistant_tokens_mask tokenizer_kwargs kwargs""".split()  # noqa: SIM905
)


def apply_template(
    spec: TokenizerSpec,
    template: str | None,
    messages: Sequence[Json],
    tools: list[Json] | None = None,
    /,
    **variables: Any,
) -> str:
    """`template` is a text, the name of one of the model's, or None for the model's default."""
    from transformers.utils.chat_template_utils import render_jinja_template  # slow to import

    template = spec.templates.get(template, template) if template else spec.template(bool(tools))
    if not template:
        raise ValueError("this model has no default chat template")
    turns = [{key: value for key, value in turn.items() if value is not None} for turn in messages]
    [prompt], _ = render_jinja_template(
        [turns], tools, chat_template=template, **spec.named_tokens | variables
    )
    return str(prompt)
