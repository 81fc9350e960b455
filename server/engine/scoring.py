"""The sequences of a request that asks for prompt_logprobs."""

from typing import Any

from corelm.model.run.runner import Job
from corelm.model.run.scoring import ScoringJob
from corelm.server.engine.request import Event
from corelm.server.engine.sequence import SequenceState


class ScoringSequence(SequenceState):
    """Only a prompt's first choice scores it, and that one skips the prefix cache."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        prompt_index, sample = divmod(self.choice, self.request.params.n)
        self.scores_prompt, self.reads_prefix_cache = sample == 0, sample != 0
        self.prompt_scores = self.request.prompt_scores[prompt_index]

    def job(self, positions: range) -> Job:
        job = super().job(positions)
        if self.output_length or not self.scores_prompt:
            return job
        targets = self.tokens[len(self.prompt_scores) + 1 : positions.stop + 1]
        chunk = job.chunk._replace(wanted=len(targets) + job.chunk.wanted)
        return ScoringJob(chunk, job.sampler, job.draft, job.allowed, targets=targets)

    def advance(self, job: Job) -> Event | None:
        is_first, event = not self.output_length, super().advance(job)
        if event and event.error:
            return event
        if isinstance(job, ScoringJob):
            self.prompt_scores += job.target_scores
        if event and is_first:
            event.prompt_scores = self.prompt_scores
        return event
