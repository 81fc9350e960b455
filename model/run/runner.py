"""Runs one step: chunks of tokens in, new tokens and their scores out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from corelm.configs.engine import MOST_REPLAYED_TOKENS
from corelm.model.layers import CausalLM
from corelm.model.run.batch import Chunk, as_array, flatten
from corelm.model.run.replay import HeadInputs, Replayer
from corelm.model.sampling.adjustments import NO_ADJUSTMENTS, StepTable
from corelm.model.sampling.bitmask import Bitmask, all_but
from corelm.model.sampling.sampler import Sampler
from corelm.model.sampling.scores import Logits, Scores
from corelm.ops.runtime.recording import as_tensor
from corelm.ops.sampler import NO_TOKEN, Draw
from corelm.ops.vocabulary import NO_MASK, VocabHead

EMPTY_TABLE = torch.from_numpy(NO_ADJUSTMENTS)
FULL_ROWS = 48  # whole rows of logits held at once, which bounds their memory
# A row's Draw, the tokens that it allows, and those that a head must rescore, however unlikely.
RowInputs = tuple[tuple[float, ...], Bitmask | None, Bitmask | None]


@dataclass
class Job:
    """One sequence's part in a step. The runner fills in the last three fields."""

    chunk: Chunk
    sampler: Sampler
    draft: Sequence[int] = ()  # the chunk's last tokens; rows after a rejected one are ignored
    allowed: Sequence[Bitmask | None] = ()  # for each new token; none is empty
    token_ids: list[int] = field(default_factory=list)
    scores: list[Scores] = field(default_factory=list)
    failed: bool = False  # the logits after `token_ids` were not finite

    def rows(self) -> range:
        """The indices of its output rows. Each gives a new token."""
        return range(len(self.allowed))

    def candidates(self, index: int) -> int:
        return self.sampler.candidates(index)

    def head_inputs(self, index: int, table: StepTable, head: VocabHead) -> RowInputs:
        position = self.chunk.start + len(self.chunk.token_ids) - len(self.draft) + index
        draw, biases, penalties = self.sampler.draw(position, self.draft[:index])
        required = self.sampler.biases.raised if head.weight.rescores else None
        return (*draw, *table.span(biases), *table.span(penalties)), self.allowed[index], required

    def take(self, index: int, token: int, logits: Logits, place: int) -> None:
        """Takes the result of a row, which is row `place` of `logits`."""
        if index and self.token_ids != self.draft[:index]:
            return  # it follows a wrong guess
        if token == NO_TOKEN:
            self.failed = True
        else:
            self.token_ids.append(token)
            if self.sampler.params.logprobs is not None:
                self.scores.append(self.sampler.score(logits, place, token))


Row = tuple[Job, int]


class Runner:
    head_start = 0.0  # the seconds for which the last step had run before it was asked for

    def __init__(self, model: CausalLM) -> None:
        self.model = model
        self.replayer = Replayer(model) if model.replays else None
        self._anything = all_but([], model.lm_head.vocab_size)
        self._nothing = np.zeros_like(self._anything)

    def run(self, jobs: Sequence[Job]) -> None:
        chunks = [job.chunk for job in jobs]
        rows = [(job, index) for job in jobs for index in job.rows()]
        top_k = self._top_k(rows)
        count = sum(len(chunk.token_ids) for chunk in chunks)
        if self.replayer and len(rows) == count <= MOST_REPLAYED_TOKENS:
            tokens, logits, hidden = self.replayer.run(chunks, top_k, self._head_inputs(rows))
            _take_results(rows, tokens[:count].tolist(), Logits(logits, hidden, self.model.lm_head))
        else:
            self._run_in_python(chunks, rows, top_k)
        for job in jobs:
            job.sampler.accept(job.token_ids)

    def _hidden_states(self, chunks: list[Chunk]) -> Tensor:
        return self.model(*flatten(chunks))

    @torch.inference_mode()
    def _run_in_python(self, chunks: list[Chunk], rows: list[Row], top_k: int) -> None:
        hidden, count = self._hidden_states(chunks), len(rows) if top_k else FULL_ROWS
        for start in range(0, len(rows), count):
            some = slice(start, start + count)
            inputs = map(as_tensor, self._head_inputs(rows[some]))
            tokens, logits = self.model.lm_head.sample(hidden[some], top_k, *inputs)
            scored = Logits(logits.numpy(), hidden[some].numpy(), self.model.lm_head)
            _take_results(rows[some], tokens.tolist(), scored)

    def _top_k(self, rows: list[Row]) -> int:
        """How many of the best logits are enough for every row, or 0 for all. If one row needs
        all, the whole head is read from memory anyway, so every row gets all."""
        head = self.model.lm_head
        if not (rows and head.searches):
            return 0
        needs = [job.candidates(index) for job, index in rows]
        return max(needs) if min(needs) > 0 and max(needs) < head.vocab_size else 0

    def _head_inputs(self, rows: list[Row]) -> HeadInputs:
        table, head = StepTable(), self.model.lm_head
        draws, allowed, required = zip(
            *[job.head_inputs(index, table, head) for job, index in rows], strict=True
        )
        adjustments = table.joined()
        return HeadInputs(
            _stacked(allowed, self._anything),
            _stacked(required, self._nothing),
            as_array("d", [*chain(*draws)], len(Draw._fields)),
            torch.from_numpy(adjustments) if len(adjustments) else EMPTY_TABLE,
        )


def _stacked(masks: Sequence[Bitmask | None], default: Bitmask) -> Tensor:
    if all(mask is None for mask in masks):
        return NO_MASK
    return torch.from_numpy(np.stack([default if mask is None else mask for mask in masks]))


def _take_results(rows: list[Row], tokens: list[int], logits: Logits) -> None:
    for place, (job, index) in enumerate(rows):
        if not job.failed:
            job.take(index, tokens[place], logits, place)
