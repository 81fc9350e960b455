"""Runs one step: chunks of tokens in, new tokens and their scores out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from corelm.configs.engine import MOST_REPLAYED_TOKENS
from corelm.model.layers import CausalLM
from corelm.model.run.batch import Chunk, as_array, flatten
from corelm.model.run.replay import HeadInputs, Replayer
from corelm.model.sampling.adjustments import NO_ADJUSTMENTS, StepTable
from corelm.model.sampling.bitmask import Bitmask, all_but, bitmask
from corelm.model.sampling.sampler import Sampler
from corelm.model.sampling.scores import Logits, Scores
from corelm.ops.runtime.recording import as_tensor
from corelm.ops.sampler import NO_TOKEN, Draw
from corelm.ops.vocabulary import NO_MASK

EMPTY_TABLE = torch.from_numpy(NO_ADJUSTMENTS)
FULL_ROWS = 48  # whole rows of logits held at once, which bounds their memory


@dataclass
class Job:
    """One sequence's part in a step. The runner fills in the last four fields."""

    chunk: Chunk
    sampler: Sampler
    # Prompt tokens to score, for prompt_logprobs. The output rows after theirs give new tokens.
    targets: Sequence[int] = ()
    draft: Sequence[int] = ()  # the chunk's last tokens; rows after a rejected one are ignored
    allowed: Sequence[Bitmask | None] = ()  # for each new token; none is empty
    target_scores: list[Scores] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    scores: list[Scores] = field(default_factory=list)
    failed: bool = False  # the logits after `token_ids` were not finite


class Row(NamedTuple):
    """One output row of a step. It scores one of a job's targets, or gives a new token."""

    job: Job
    index_in_job: int
    is_target: bool


class Runner:
    def __init__(self, model: CausalLM) -> None:
        self.model = model
        self.replayer = Replayer(model) if model.replays else None
        self._anything = all_but([], model.lm_head.vocab_size)
        self._nothing = np.zeros_like(self._anything)

    def run(self, jobs: Sequence[Job]) -> None:
        chunks = [job.chunk for job in jobs]
        rows = [
            Row(job, index, is_target)
            for job in jobs
            for is_target, items in ((True, job.targets), (False, job.allowed))
            for index in range(len(items))
        ]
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
        needs = [0 if is_target else job.sampler.candidates(i) for job, i, is_target in rows]
        return max(needs) if min(needs) > 0 and max(needs) < head.vocab_size else 0

    def _head_inputs(self, rows: list[Row]) -> HeadInputs:
        settings: list[float] = []
        table, allowed, required = StepTable(), [], []
        for job, index, is_target in rows:
            if is_target:
                settings += Draw()
            else:
                position = job.chunk.start + len(job.chunk.token_ids) - len(job.draft) + index
                draw, biases, penalties = job.sampler.draw(position, job.draft[:index])
                settings += *draw, *table.span(biases), *table.span(penalties)
            allowed.append(None if is_target else job.allowed[index])
            required.append(self._required(job, index, is_target))
        adjustments = table.joined()
        return HeadInputs(
            _stacked(allowed, self._anything),
            _stacked(required, self._nothing),
            as_array("d", settings, len(Draw._fields)),
            torch.from_numpy(adjustments) if len(adjustments) else EMPTY_TABLE,
        )

    def _required(self, job: Job, index: int, is_target: bool) -> Bitmask | None:
        """For a head that rescores: the tokens that matter to a row, however unlikely."""
        head = self.model.lm_head
        if not head.weight.rescores:
            return None
        if is_target:
            return bitmask([job.targets[index]], head.vocab_size)
        return job.sampler.biases.raised


def _stacked(masks: list[Bitmask | None], default: Bitmask) -> Tensor:
    if all(mask is None for mask in masks):
        return NO_MASK
    return torch.from_numpy(np.stack([default if mask is None else mask for mask in masks]))


def _take_results(rows: list[Row], tokens: list[int], logits: Logits) -> None:
    for place, (job, index, is_target) in enumerate(rows):
        params, token = job.sampler.params, tokens[place]
        follows_wrong_guess = not is_target and index and job.token_ids != job.draft[:index]
        if job.failed or follows_wrong_guess:
            continue
        if token == NO_TOKEN:
            job.failed = True
        elif is_target:
            target, alternatives = job.targets[index], params.prompt_logprobs or 0
            job.target_scores.append(logits.scores(place, target, alternatives, [target]))
        else:
            job.token_ids.append(token)
            if params.logprobs is not None:
                job.scores.append(job.sampler.score(logits, place, token))
