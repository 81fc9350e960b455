"""A job that also computes the log-probabilities of known tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from corelm.model.run.runner import Job, RowInputs
from corelm.model.sampling.adjustments import StepTable
from corelm.model.sampling.bitmask import bitmask
from corelm.model.sampling.scores import Logits, Scores
from corelm.ops.sampler import NO_TOKEN, Draw
from corelm.ops.vocabulary import VocabHead


@dataclass
class ScoringJob(Job):
    """The rows that score `targets` come before those of new tokens, and have negative indices."""

    targets: Sequence[int] = ()
    target_scores: list[Scores] = field(default_factory=list)

    def rows(self) -> range:
        return range(-len(self.targets), len(self.allowed))

    def candidates(self, index: int) -> int:
        return 0 if index < 0 else super().candidates(index)

    def head_inputs(self, index: int, table: StepTable, head: VocabHead) -> RowInputs:
        if index >= 0:
            return super().head_inputs(index, table, head)
        required = bitmask([self.targets[index]], head.vocab_size) if head.weight.rescores else None
        return Draw(), None, required

    def take(self, index: int, token: int, logits: Logits, place: int) -> None:
        if index >= 0:
            super().take(index, token, logits, place)
        elif token == NO_TOKEN:
            self.failed = True
        else:
            target, alternatives = self.targets[index], self.sampler.params.prompt_logprobs or 0
            self.target_scores.append(logits.scores(place, target, alternatives, [target]))
