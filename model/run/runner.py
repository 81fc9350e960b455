"""Runs one step: chunks of tokens in, new tokens and their scores out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from corelm.model.layers import Decoder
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
    # The known tokens that follow the wanted rows. Each row beyond them can give a new token.
    targets: Sequence[int] = ()
    draft: Sequence[int] = ()  # the guesses that end the chunk; a wrong one voids the rows after it
    allowed: Sequence[Bitmask | None] = ()  # for each new token; none is empty
    target_scores: list[Scores] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    scores: list[Scores] = field(default_factory=list)
    failed: bool = False  # the logits after `token_ids` were not finite


class Runner:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder

    @torch.inference_mode()
    def run(self, jobs: Sequence[Job]) -> None:
        hidden = self.decoder(*flatten([job.chunk for job in jobs]))
        # A row's place counts from the first new token's, so those of targets are negative.
        rows = [(job, i) for job in jobs for i in range(-len(job.targets), len(job.allowed))]
        needs = [0 if place < 0 else job.sampler.candidates(place) for job, place in rows]
        masks = [None if place < 0 else job.allowed[place] for job, place in rows]
        for row, logits, ids in self._logits(hidden, needs, masks):
            job, place = rows[row]
            if job.failed or (place > 0 and job.token_ids != job.draft[:place]):
                continue
            if not np.isfinite(logits.max()):
                job.failed = True
            elif place < 0:
                alternatives = job.sampler.params.prompt_logprobs or 0
                job.target_scores.append(score(logits, job.targets[place], alternatives))
            else:
                _sample(job, place, logits, ids)

    def _logits(
        self, hidden: Tensor, needs: list[int], masks: list[Bitmask | None]
    ) -> Iterator[tuple[int, Floats, Ids]]:
        """Each row's logits by rising id: all where it needs 0, else at least the best it needs."""
        head = self.decoder.lm_head
        if head.searches and needs and min(needs) > 0 and max(needs) < head.vocab_size:
            allowed = None
            if any(mask is not None for mask in masks):
                anything = all_but([], head.vocab_size)
                allowed = torch.from_numpy(np.stack([anything if m is None else m for m in masks]))
            logits, ids = (part.numpy() for part in head(hidden, max(needs), allowed))
            for row, order in enumerate(ids.argsort(axis=1)):
                yield row, logits[row, order], ids[row, order]
            return
        # Once one row has the whole head read from memory, the others may as well share it.
        for start in range(0, len(needs), FULL_ROWS):
            logits, ids = (part.numpy() for part in head(hidden[start : start + FULL_ROWS], 0))
            for row in range(len(logits)):
                yield start + row, logits[row], ids[row]


def _sample(job: Job, place: int, logits: Floats, ids: Ids) -> None:
    mask = job.allowed[place]
    kept = slice(None) if mask is None else is_set(mask, ids)
    position = job.chunk.start + len(job.chunk.token_ids) - len(job.draft) + place
    token_id = job.sampler.sample(logits[kept], ids[kept], position)
    job.sampler.accept(token_id)
    job.token_ids.append(token_id)
    if (alternatives := job.sampler.params.logprobs) is not None:
        job.scores.append(score(logits, token_id, alternatives))
