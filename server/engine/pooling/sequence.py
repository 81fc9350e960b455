"""The engine's side of pooling: a sequence that ends with its prompt, and keeps hidden states."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from corelm.configs.errors import RequestError
from corelm.model.run.batch import Chunk
from corelm.model.run.runner import Job, Runner
from corelm.server.engine.request import EngineRequest, Event
from corelm.server.engine.sequence import SequenceState

Vector = NDArray[np.float64]
NOT_FINITE = "the model's hidden states are not finite: its weights may be damaged"


@dataclass(frozen=True, eq=False)
class PoolingRequest(EngineRequest):
    pooler: object = None  # that made it, by which its engine is found
    token_types: Sequence[Sequence[int]] = ()  # of each prompt; only a cross-encoder has any
    averages: bool = False  # over all tokens, in place of taking the last
    vectors: dict[int, Vector] = field(default_factory=dict)  # by prompt, as the engine ends them


class PoolingJob(Job):
    hidden: Tensor  # of the chunk's wanted rows


class PoolingSequence(SequenceState):
    request: PoolingRequest

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.reads_prefix_cache = not self.request.averages
        self._first = 0 if self.request.averages else len(self.tokens) - 1
        self._next = self._first  # the position to pool next; it outlives a preemption
        self._total: Any = 0.0

    def job(self, positions: range) -> Job:
        tokens = self.tokens[positions.start : positions.stop]
        wanted = max(0, positions.stop - self._next)
        chunk = Chunk(tokens, positions.start, self.blocks, wanted, self.slots, len(self.tokens))
        return PoolingJob(chunk, self.sampler)

    def advance(self, job: Job) -> Event | None:
        assert isinstance(job, PoolingJob)
        for row in job.hidden.double().numpy():  # in order, so that chunks cannot change the sum
            self._total = self._total + row
        self._next += len(job.hidden)
        if self._next < len(self.tokens):
            return None
        event = Event(self.request, self.choice, cached_tokens=self.cached_tokens or 0)
        self.request.vectors[self.choice] = self._total / (self._next - self._first)
        event.finish_reason = "stop"
        if not np.isfinite(self._total).all():
            event.finish_reason, event.error = "error", RequestError(NOT_FINITE, status=500)
        return event


class PoolingRunner(Runner):
    """Pooling jobs go last in a step, and their rows are kept from the head."""

    def run(self, jobs: Sequence[Job]) -> None:
        self._pooling = [job for job in jobs if isinstance(job, PoolingJob)]
        super().run([*(job for job in jobs if not isinstance(job, PoolingJob)), *self._pooling])

    def _hidden_states(self, chunks: list[Chunk]) -> Tensor:
        hidden, counts = super()._hidden_states(chunks), [j.chunk.wanted for j in self._pooling]
        others, *parts = hidden.split([len(hidden) - sum(counts), *counts])
        for job, part in zip(self._pooling, parts, strict=True):
            job.hidden = part
        return others
