"""What LLM.embed and LLM.score take, under vLLM's names."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class PoolingParams:
    dimensions: int | None = None  # truncates an embedding to this length
    use_activation: bool | None = None  # whether to normalize an embedding, or a score
    truncate_prompt_tokens: int | None = None  # keeps a text's start; -1 keeps as much as fits
