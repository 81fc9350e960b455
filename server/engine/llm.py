"""The engine without a server, under vLLM's names."""

import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import RequestError
from corelm.configs.sampling import SamplingParams
from corelm.model.sampling.scores import Scores
from corelm.server.engine.engine import Engine
from corelm.server.engine.request import EngineRequest, Event, fold

# Text, token ids, {"prompt": text} or {"prompt_token_ids": ids}.
Prompt = str | Sequence[int] | Mapping[str, Any]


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


@dataclass(frozen=True)
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int


class LLM:
    """Keywords are the engine flags of `serve`, with underscores. For one thread at a time."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        if isinstance(settings.get("dtype"), torch.dtype):
            settings["dtype"] = str(settings["dtype"]).removeprefix("torch.")
        self._engine = Engine(EngineConfig(model=os.fspath(model), **settings))
        self._engine.team.release_caller()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. Without params, the model's own defaults apply."""
        batch = _as_batch(prompts)
        params = sampling_params or SamplingParams(**self._engine.validator.sampling_defaults)
        each = [params] * len(batch) if isinstance(params, SamplingParams) else params
        if len(each) != len(batch):
            raise RequestError("give one SamplingParams, or one for each prompt")
        requests = [
            self._engine.validator.request([self._tokenize(p)], one)
            for p, one in zip(batch, each, strict=True)
        ]
        events = self._run(requests)
        return [
            self._output(prompt, request, fold(request, events[request]))
            for prompt, request in zip(batch, requests, strict=True)
        ]

    def _tokenize(self, prompt: str | list[int]) -> list[int]:
        return (
            self._engine.validator.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        )

    def _run(self, requests: list[EngineRequest]) -> dict[EngineRequest, list[Event]]:
        engine = self._engine
        engine.team.resize(engine.team.most)
        events: dict[EngineRequest, list[Event]] = {request: [] for request in requests}
        try:
            for request in requests:
                engine.add(request)
            while not engine.is_idle:
                for event in engine.step():
                    if event.error:
                        raise event.error
                    events[event.request].append(event)
        except BaseException:
            engine.reset()
            raise
        finally:
            engine.team.release_caller()
        return events

    def _output(
        self, prompt: Prompt, request: EngineRequest, choices: list[Event]
    ) -> RequestOutput:
        params = request.params
        outputs = [
            CompletionOutput(
                choice.choice,
                choice.text,
                choice.token_ids,
                None if params.logprobs is None else [*map(self._logprobs, choice.scores)],
                choice.finish_reason,
                choice.stop_reason,
            )
            for choice in choices
        ]
        prompt_logprobs = [None, *map(self._logprobs, choices[0].prompt_scores)]
        return RequestOutput(
            prompt if isinstance(prompt, str) else None,
            request.prompts[0],
            None if params.prompt_logprobs is None else prompt_logprobs,
            outputs,
            choices[0].cached_tokens,
        )

    def _logprobs(self, scores: Scores) -> dict[int, Logprob]:
        text = self._engine.validator.tokenizer.token_text
        return {
            score.token_id: Logprob(score.logprob, score.rank, text(score.token_id))
            for score in (scores.chosen, *scores.top)
        }


def _as_batch(prompts: Any) -> list[str | list[int]]:
    is_single = isinstance(prompts, str | Mapping) or (
        len(prompts) and isinstance(prompts[0], Integral)
    )
    batch: list[str | list[int]] = []
    for prompt in [prompts] if is_single else prompts:
        if isinstance(prompt, Mapping):
            if list(prompt) not in (["prompt"], ["prompt_token_ids"]):
                raise RequestError(
                    "a prompt's dict holds either prompt or prompt_token_ids", "prompt"
                )
            [prompt] = prompt.values()
        batch.append(prompt if isinstance(prompt, str) else [*map(operator.index, prompt)])
    return batch
