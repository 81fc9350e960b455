"""Runs one step: chunks of tokens in, new tokens and their scores out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from corelm.model.layers import CausalLM
from corelm.model.run.batch import Chunk, flatten
from corelm.model.sampling.bitmask import Bitmask, all_but, bitmask, is_set
from corelm.model.sampling.sampler import Sampler
from corelm.model.sampling.scores import Floats, Ids, Scores, score
from corelm.ops.vocabulary import NO_MASK

FULL_ROWS = 48  # whole rows of logits held at once, which bounds their memory


@dataclass
class Job:
    """One sequence's part in a step. The runner fills in the last four fields."""

    chunk: Chunk
    sampler: Sampler
    # Prompt tokens to score, for prompt_logprobs. The wanted rows after theirs give new tokens.
    targets: Sequence[int] = ()
    draft: Sequence[int] = ()  # the guesses that end the chunk; a wrong one voids the rows after it
    allowed: Sequence[Bitmask | None] = ()  # for each new token; none is empty
    target_scores: list[Scores] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    scores: list[Scores] = field(default_factory=list)
    failed: bool = False  # the logits after `token_ids` were not finite


class Row(NamedTuple):
    """A wanted hidden state. It scores a job's target, or gives a new token, by their index."""

    job: Job
    index_in_job: int
    is_target: bool


class Runner:
    def __init__(self, model: CausalLM) -> None:
        self.model = model
        self._anything = all_but([], model.lm_head.vocab_size)
        self._nothing = np.zeros_like(self._anything)

    @torch.inference_mode()
    def run(self, jobs: Sequence[Job]) -> None:
        hidden = self.model(*flatten([job.chunk for job in jobs]))
        rows: list[Row] = []
        for job in jobs:
            rows += (Row(job, index, True) for index in range(len(job.targets)))
            rows += (Row(job, index, False) for index in range(len(job.allowed)))
        for row, (logits, ids) in zip(rows, self._logits(hidden, rows), strict=True):
            job, index, is_target = row
            follows_wrong_guess = not is_target and index and job.token_ids != job.draft[:index]
            if job.failed or follows_wrong_guess:
                continue
            if not np.isfinite(logits.max()):
                job.failed = True
            elif is_target:
                alternatives = job.sampler.params.prompt_logprobs or 0
                job.target_scores.append(score(logits, job.targets[index], alternatives))
            else:
                _sample(job, index, logits, ids)

    def _required(self, row: Row) -> Bitmask | None:
        """For a head that rescores: the tokens that matter to this row, however unlikely."""
        head, job = self.model.lm_head, row.job
        if not head.weight.rescores:
            return None
        ids = [job.targets[row.index_in_job]] if row.is_target else job.sampler.raised_tokens
        return bitmask(ids, head.vocab_size) if ids else None

    def _logits(self, hidden: Tensor, rows: list[Row]) -> Iterator[tuple[Floats, Ids]]:
        """Each row's logits and their ids, in id order: all, or the best that its sampler needs."""
        head = self.model.lm_head
        needs = [0 if is_target else job.sampler.candidates(i) for job, i, is_target in rows]
        masks = [None if is_target else job.allowed[i] for job, i, is_target in rows]
        anything, nothing = self._anything, self._nothing
        if head.searches and needs and min(needs) > 0 and max(needs) < head.vocab_size:
            logits, ids = (p.numpy() for p in head(hidden, max(needs), _stacked(masks, anything)))
            for row, order in enumerate(ids.argsort(axis=1)):
                yield logits[row, order], ids[row, order]
            return
        # Once one row has the whole head read from memory, the others may as well share it.
        for start in range(0, len(rows), FULL_ROWS):
            some = slice(start, start + FULL_ROWS)
            allowed = _stacked(masks[some], anything)
            required = _stacked([*map(self._required, rows[some])], nothing)
            logits, ids = (part.numpy() for part in head(hidden[some], 0, allowed, required))
            yield from zip(logits, ids, strict=True)


def _stacked(masks: list[Bitmask | None], default: Bitmask) -> Tensor:
    if all(mask is None for mask in masks):
        return NO_MASK
    return torch.from_numpy(np.stack([default if mask is None else mask for mask in masks]))


def _sample(job: Job, index: int, logits: Floats, ids: Ids) -> None:
    mask = job.allowed[index]
    kept = slice(None) if mask is None else is_set(mask, ids)
    position = job.chunk.start + len(job.chunk.token_ids) - len(job.draft) + index
    token_id = job.sampler.sample(logits[kept], ids[kept], position)
    job.sampler.accept(token_id)
    job.token_ids.append(token_id)
    if (alternatives := job.sampler.params.logprobs) is not None:
        job.scores.append(score(logits, token_id, alternatives))
