"""The request that every route and LLM give the engine, and the events that answer it."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from corelm.configs.errors import RequestError
from corelm.configs.sampling import SamplingParams
from corelm.model.sampling.adjustments import NO_BIASES, Biases
from corelm.model.sampling.scores import Scores
from corelm.server.engine.constraints import TokenRules


@dataclass(frozen=True, eq=False)
class EngineRequest:
    """Tokenized prompts. Choice number `prompt * n + sample` is one sequence in the engine."""

    prompts: list[list[int]]
    params: SamplingParams
    cache_salt: str | None = None
    rules: TokenRules | None = None  # None if every token is allowed
    marks: Mapping[int, str] = field(default_factory=dict)  # for Detokenizer
    eos_token_ids: frozenset[int] = frozenset()
    biases: Biases = NO_BIASES
    end_text: str = ""  # a stop string that counts as the model's own end
    arrival: float = field(default_factory=time.monotonic)
    sequence_class: Any = None  # a subclass of SequenceState, for pooling

    @cached_property
    def stop_token_ids(self) -> frozenset[int]:
        return frozenset(self.params.stop_token_ids or ())

    @cached_property
    def prompt_scores(self) -> list[list[Scores]]:
        """Of each prompt, as far as the engine has scored it."""
        return [[] for _ in self.prompts]

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.params.n


@dataclass
class Event:
    """One choice's new output. Its last event has a `finish_reason`: stop, length or error."""

    request: EngineRequest
    choice: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    scores: list[Scores] = field(default_factory=list)
    # On a choice's first event: one for each prompt token after the first.
    prompt_scores: list[Scores] = field(default_factory=list)
    cached_tokens: int = 0
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    error: RequestError | None = None
    time: float = field(default_factory=time.monotonic)


def fold(request: EngineRequest, events: Iterable[Event]) -> list[Event]:
    """Adds up a stream of events into one event for each choice, in order."""
    totals = [Event(request, choice) for choice in range(request.choices)]
    texts: list[list[str]] = [[] for _ in totals]
    for event in events:
        total = totals[event.choice]
        texts[event.choice].append(event.text)
        total.token_ids += event.token_ids
        total.scores += event.scores
        total.prompt_scores += event.prompt_scores
        total.cached_tokens = event.cached_tokens
        total.finish_reason, total.stop_reason = event.finish_reason, event.stop_reason
        total.error = event.error
    for total, parts in zip(totals, texts, strict=True):
        total.text = "".join(parts)
    return totals
