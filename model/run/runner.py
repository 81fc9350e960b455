"""Runs one step: chunks of tokens in, new tokens and their scores out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from corelm.model.layers import CausalLM
from corelm.model.run.batch import Chunk, flatten
from corelm.model.sampling.bitmask import Bitmask, all_but, is_set
from corelm.model.sampling.sampler import Sampler
from corelm.model.sampling.scores import Floats, Ids, Scores, score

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

    @torch.inference_mode()
    def run(self, jobs: Sequence[Job]) -> None:
        hidden = self.model(*flatten([job.chunk for job in jobs]))
        rows: list[Row] = []
        for job in jobs:
            rows += (Row(job, index, True) for index in range(len(job.targets)))
            rows += (Row(job, index, False) for index in range(len(job.allowed)))
        needs = [0 if is_target else job.sampler.candidates(i) for job, i, is_target in rows]
        masks = [None if is_target else job.allowed[i] for job, i, is_target in rows]
        for row, (logits, ids) in zip(rows, self._logits(hidden, needs, masks), strict=True):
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

    def _logits(
        self, hidden: Tensor, needs: list[int], masks: list[Bitmask | None]
    ) -> Iterator[tuple[Floats, Ids]]:
        """Each row's logits and their ids, in id order.

        A row gets at least the `needs` best, or all of them if its `needs` is 0.
        """
        head = self.model.lm_head
        if head.searches and needs and min(needs) > 0 and max(needs) < head.vocab_size:
            allowed = None
            if any(mask is not None for mask in masks):
                anything = all_but([], head.vocab_size)
                allowed = torch.from_numpy(np.stack([anything if m is None else m for m in masks]))
            logits, ids = (part.numpy() for part in head(hidden, max(needs), allowed))
            for row, order in enumerate(ids.argsort(axis=1)):
                yield logits[row, order], ids[row, order]
            return
        # Once one row has the whole head read from memory, the others may as well share it.
        for start in range(0, len(needs), FULL_ROWS):
            logits, ids = (part.numpy() for part in head(hidden[start : start + FULL_ROWS], 0))
            yield from zip(logits, ids, strict=True)


def _sample(job: Job, index: int, logits: Floats, ids: Ids) -> None:
    mask = job.allowed[index]
    kept = slice(None) if mask is None else is_set(mask, ids)
    position = job.chunk.start + len(job.chunk.token_ids) - len(job.draft) + index
    token_id = job.sampler.sample(logits[kept], ids[kept], position)
    job.sampler.accept(token_id)
    job.token_ids.append(token_id)
    if (alternatives := job.sampler.params.logprobs) is not None:
        job.scores.append(score(logits, token_id, alternatives))
