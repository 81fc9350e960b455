"""What LLM returns."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from corelm.model.sampling.scores import Scores
from corelm.server.engine.request import EngineRequest, Event
from corelm.server.text.spelling import Spelling
from corelm.server.text.tokenizer import TOKEN_BREAK, Tokenizer

Pooled = TypeVar("Pooled")


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: str | int | None
    cumulative_logprob: float | None = None  # only with logprobs

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(frozen=True)
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    request_id: str = field(default="", compare=False)
    finished: bool = True


def request_output(
    tokenizer: Tokenizer,
    request_id: str,
    prompt: object,
    request: EngineRequest,
    choices: list[Event],
) -> RequestOutput:
    spelling = Spelling(tokenizer)

    def by_token(scores: Scores) -> dict[int, Logprob]:
        return {
            score.token_id: Logprob(score.logprob, score.rank, spelling.token_text(score.token_id))
            for score in (scores.chosen, *scores.top)
        }

    is_scored = request.params.logprobs is not None
    outputs = [
        CompletionOutput(
            choice.choice,
            choice.text,
            choice.token_ids,
            [*map(by_token, choice.scores)] if is_scored else None,
            choice.finish_reason,
            choice.stop_reason,
            sum(scores.chosen.logprob for scores in choice.scores) if is_scored else None,
        )
        for choice in choices
    ]
    prompt_logprobs = [None, *map(by_token, choices[0].prompt_scores)]
    return RequestOutput(
        prompt.replace(TOKEN_BREAK, "") if isinstance(prompt, str) else None,
        request.prompts[0],
        None if request.params.prompt_logprobs is None else prompt_logprobs,
        outputs,
        choices[0].cached_tokens,
        request_id,
    )


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True)
class PoolingRequestOutput(Generic[Pooled]):
    outputs: Pooled
    prompt_token_ids: list[int]
    request_id: str = field(default="", compare=False)
    finished: bool = True
