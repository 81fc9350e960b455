"""Runners that hand hidden states from the served model to its head, and from guess to guess."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from corelm.model.drafters.base import DraftHead
from corelm.model.layers import ALL_ROWS, CausalLM
from corelm.model.run.batch import Chunk, flatten
from corelm.model.run.replay import HeadInputs, Outputs, Replayer
from corelm.model.run.runner import Job, RowInputs, Runner
from corelm.model.sampling.adjustments import StepTable
from corelm.model.sampling.scores import Floats, Logits
from corelm.ops.sampler import Draw
from corelm.ops.vocabulary import VocabHead


class StateRunner(Runner):
    """For the served model. After a step, `states` has those of each job's last tokens: all of
    them with `keeps_all`, and else the wanted ones. They are valid until the next step."""

    def __init__(self, model: CausalLM, keeps_all: bool) -> None:
        super().__init__(model)
        self.keeps_all = keeps_all
        self.replayer = self._replayer = _StateReplayer(model) if model.replays else None
        self.states: list[Floats] = []
        self._from_python: Floats | None = None

    def run(self, jobs: Sequence[Job]) -> None:
        super().run(jobs)
        hidden, self._from_python = self._from_python, None
        if hidden is None:
            assert self._replayer
            hidden = self._replayer.hidden
        counts = [len(j.chunk.token_ids) if self.keeps_all else j.chunk.wanted for j in jobs]
        ends = accumulate(counts)
        self.states = [hidden[end - count : end] for count, end in zip(counts, ends, strict=True)]

    def _hidden_states(self, chunks: list[Chunk]) -> Tensor:
        token_ids, layout, rows = flatten(chunks)
        hidden = self.model(token_ids, layout, ALL_ROWS if self.keeps_all else rows)
        self._from_python = hidden.numpy()
        return hidden[rows] if self.keeps_all else hidden


class _StateReplayer(Replayer):
    def run(self, chunks: Sequence[Chunk], top_k: int, head: HeadInputs) -> Outputs:
        outputs = super().run(chunks, top_k, head)
        self.hidden = outputs.hidden
        return outputs


@dataclass(kw_only=True)
class GuessJob(Job):
    """One guess, from its last row. The other rows have outputs only so that it can be replayed."""

    states: Floats  # for each token
    position: int  # of the guess, which decides the sampler's noise
    hidden: Floats = field(init=False)  # the last row's output

    def rows(self) -> range:
        return range(1 - len(self.states), 1)

    def head_inputs(self, index: int, table: StepTable, head: VocabHead) -> RowInputs:
        if index < 0:
            return Draw(), None, None
        draw, biases, penalties = self.sampler.draw(self.position, ())
        return (*draw, *table.span(biases), *table.span(penalties)), self.allowed[0], None

    def take(self, index: int, token: int, logits: Logits, place: int) -> None:
        if index == 0:
            self.hidden = logits.hidden[place, None].copy()
            super().take(index, token, logits, place)


class HeadRunner(Runner):
    """It runs GuessJobs."""

    model: DraftHead

    @torch.inference_mode()
    def run(self, jobs: Sequence[Job]) -> None:
        states = [job.states for job in jobs if isinstance(job, GuessJob)]
        self._feed([job.chunk for job in jobs], states)
        super().run(jobs)

    @torch.inference_mode()
    def store(self, chunks: Sequence[Chunk], states: Sequence[Floats]) -> None:
        self._feed(chunks, states)
        self.model.store(flatten(chunks)[1])

    @torch.inference_mode()
    def next_states(self, job: GuessJob) -> Floats:
        return self.model.next_states(torch.from_numpy(job.hidden)).numpy()

    def _feed(self, chunks: Sequence[Chunk], states: Sequence[Floats]) -> None:
        token_ids = np.array([token for chunk in chunks for token in chunk.token_ids], np.int32)
        self.model.feed(torch.from_numpy(token_ids), torch.from_numpy(np.concatenate(states)))
