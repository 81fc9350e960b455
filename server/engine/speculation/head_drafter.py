"""Drafts with a head that was trained for the served model, and reads its final hidden states."""

from collections.abc import Mapping

from corelm.model.drafters.runners import GuessJob, HeadRunner, StateRunner
from corelm.model.run.runner import Job
from corelm.server.engine.sequence import SequenceState
from corelm.server.engine.speculation.draft_cache import Cursors
from corelm.server.engine.speculation.draft_model import Attempt, ModelDrafter
from corelm.server.engine.speculation.head_cache import HeadCache

MOST_UNREAD = 6  # states that may share the first guess's step, where each costs a row of logits


class HeadDrafter(ModelDrafter):
    runner: HeadRunner
    cache: HeadCache

    def __init__(self, runner: HeadRunner, served: StateRunner, relative_size: float) -> None:
        vocab_size = served.model.lm_head.vocab_size
        super().__init__(runner, HeadCache(runner), vocab_size, relative_size, hints=None)
        self.served = served

    def record(self, jobs: Mapping[SequenceState, Job]) -> None:
        """After each of the served model's steps."""
        self.cache.add(jobs, self.served.states)

    def _catch_up(self, cursors: Cursors, is_probe: bool) -> None:
        """There is under a block to read, and it would be read at that block's end in any case."""
        behind = [s for s in cursors if len(self.cache.unread[s].states) > MOST_UNREAD]
        self.cache.store(behind)
        for sequence in behind:
            cursors[sequence].computed = sequence.computed

    def _job(self, attempt: Attempt, takes_hint: bool) -> Job:
        sequence, guesses = attempt.sequence, attempt.draft
        unread = self.cache.unread[sequence]
        chunk, states = unread.chunk(sequence), unread.states
        if isinstance(attempt.job, GuessJob):
            start = unread.end - 1 + len(guesses) * self.runner.model.has_cache
            chunk = chunk._replace(token_ids=guesses[-1:], start=start, wanted=1)
            states = self.runner.next_states(attempt.job)
        allowed, position = [self._allowed(sequence)], len(sequence.tokens) + len(guesses)
        return GuessJob(chunk, attempt.sampler, allowed=allowed, states=states, position=position)
