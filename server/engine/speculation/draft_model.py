"""Drafts with a smaller model, or a quantized copy, while its guesses are worth their cost."""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from corelm.model.run.batch import Chunk, Slots
from corelm.model.run.runner import Job, Runner
from corelm.model.run.scoring import ScoringJob
from corelm.model.sampling.bitmask import Bitmask, words
from corelm.ops.sampler import NO_TOKEN
from corelm.server.engine.sequence import SequenceState
from corelm.server.engine.speculation.acceptance import Acceptance, Guess
from corelm.server.engine.speculation.costs import Costs, timed_average
from corelm.server.engine.speculation.draft_cache import Cursor, Cursors, DraftCache
from corelm.server.engine.speculation.drafter import Drafts
from corelm.server.engine.speculation.guessing_sampler import GuessingSampler
from corelm.server.engine.speculation.lookup import PromptLookup
from corelm.server.engine.speculation.probing import ProbingBudget

MOST_PENDING = 12  # unread tokens that may share the first guess's step; more need a catch-up
CATCH_UP_TOKENS = 256  # in one step, so that a long prompt causes no long pause
MARGIN = 1.2  # a first guess must be expected to gain this many times its cost
BEST_CASE_RATE = 0.9  # no probes are made if drafting would lose time even at this acceptance rate

logger = logging.getLogger(__name__)


@dataclass
class Attempt:
    """One sequence's drafting in one step."""

    sequence: SequenceState
    cursor: Cursor
    limit: int
    sampler: GuessingSampler
    guesses: list[Guess] = field(default_factory=list)
    draft: list[int] = field(default_factory=list)  # the guesses that are worth checking
    chance: float = 1  # that all are right
    job: Job | None = None  # its latest

    def gain(self, chance: float, costs: Costs) -> float:
        """The seconds saved by one more guess, which has this chance if the others are right."""
        return costs.gain(self.chance * chance, len(self.draft) + 1)


class ModelDrafter:
    def __init__(
        self,
        runner: Runner,
        cache: DraftCache,
        served_vocab_size: int,
        relative_size: float,
        hints: PromptLookup | None,
    ) -> None:
        """`relative_size` is its weights' bytes over the served model's. With `hints`, the draft
        model speculates too: a right hint gives it two guesses in one step."""
        self.runner, self.cache, self.hints = runner, cache, hints
        self.acceptance, self.probing = Acceptance(), ProbingBudget()
        self.vocab_size = min(runner.model.lm_head.vocab_size, served_vocab_size)
        self._samplers: WeakKeyDictionary[SequenceState, GuessingSampler] = WeakKeyDictionary()
        # The time of its step over that of a plain one, which varies little with the batch.
        self._relative_cost = self._relative_size = relative_size
        self._has_failed = False

    def draft(self, limits: Mapping[SequenceState, int], costs: Costs) -> Drafts:
        self.acceptance.learn(limits)
        loss = _loss(self.acceptance.rate, MARGIN * self._relative_cost, len(limits), costs)
        best_case_cost = min(self._relative_cost, self._relative_size)
        could_pay = _loss(BEST_CASE_RATE, best_case_cost, len(limits), costs) < 0
        self.probing.save(costs.plain_seconds, is_drafting=loss <= 0)
        if loss > 0 and not (could_pay and self.probing.affords(loss, 0)):
            return {}
        with self.cache.cursors(list(limits)) as cursors:
            if loss > 0 and not self.probing.affords(loss, _unread(cursors)):
                return {}
            self._catch_up(cursors, is_probe=loss > 0)
            attempts = [
                Attempt(sequence, cursor, limits[sequence], self._sampler(sequence))
                for sequence, cursor in cursors.items()
                if len(sequence.tokens) - cursor.computed <= MOST_PENDING
            ]
            continuing = attempts
            while continuing:
                continuing = self._guess(continuing, costs)
        if attempts and loss > 0:
            self.probing.spend(loss)
        for attempt in attempts:
            self.acceptance.expect(attempt.sequence, attempt.guesses)
            self.cache.keep_guesses(attempt.sequence, attempt.sampler.guesses[:-1])
        return {attempt.sequence: attempt.draft for attempt in attempts}

    def _guess(self, attempts: list[Attempt], costs: Costs) -> list[Attempt]:
        """One step of the draft model. Returns the attempts that go on."""
        started = time.perf_counter()
        # A hint adds a row, which is nearly free only for a single sequence.
        jobs = [self._job(attempt, takes_hint=len(attempts) == 1) for attempt in attempts]
        self.runner.run(jobs)
        if len(jobs) == costs.sequences:
            cost = (time.perf_counter() - started) / costs.plain_seconds
            self._relative_cost = timed_average(self._relative_cost, cost, 0.9)
        continuing, rate = [], self.acceptance.rate
        for attempt, job in zip(attempts, jobs, strict=True):
            attempt.cursor.computed, attempt.job = len(attempt.sequence.tokens), job
            if self._extend(attempt, job, costs) and attempt.gain(rate, costs) > 0:
                continuing.append(attempt)
        gain = sum(attempt.gain(rate, costs) for attempt in continuing)
        return continuing if gain > self._relative_cost * costs.plain_seconds else []

    def _extend(self, attempt: Attempt, job: Job, costs: Costs) -> bool:
        """Adds the job's guesses while they are worth checking. Returns whether more may follow."""
        for token, scores in zip(job.token_ids, job.scores, strict=True):
            guess = Guess.of(token, math.exp(scores.chosen.logprob), job.sampler.params)
            attempt.guesses.append(guess)
            chance = self.acceptance.chance(guess)
            if token >= self.vocab_size or attempt.gain(chance, costs) <= 0:
                return False
            attempt.draft.append(token)
            attempt.chance *= chance
        if job.failed:
            attempt.guesses.append(Guess.of(NO_TOKEN, 0, job.sampler.params))  # a wrong one
            if not self._has_failed:
                logger.warning("The draft model's logits are not finite: it may be damaged.")
            self._has_failed = True
        return not job.failed and len(attempt.draft) < attempt.limit

    def _job(self, attempt: Attempt, takes_hint: bool) -> Job:
        sequence, cursor, guesses = attempt.sequence, attempt.cursor, attempt.draft
        if guesses:
            source = cursor.known.target if len(guesses) == 1 else cursor.guessed
            start, slots = len(sequence.tokens) + len(guesses) - 1, Slots(source, cursor.guessed)
            tokens = guesses[-1:]
        else:
            start, slots = cursor.computed, cursor.known
            tokens = self._known(sequence, start)
        hint = []
        if self.hints and takes_hint and len(guesses) + 2 <= attempt.limit:
            hint = [t for t in self.hints.hint(sequence, guesses) if t < self.vocab_size]
        # Scoring the earlier tokens gives every row an output, which step replay requires.
        chunk = Chunk(tokens + hint, start, sequence.blocks, len(tokens + hint), slots)
        masks = [self._allowed(sequence)] * (1 + len(hint))
        return ScoringJob(chunk, attempt.sampler, hint, masks, targets=tokens[1:])

    def _allowed(self, sequence: SequenceState) -> Bitmask | None:
        """It follows allowed_token_ids. A guess that breaks any other rule ends the draft."""
        if not (rules := sequence.request.rules) or rules.allowed is None:
            return None
        return np.resize(rules.allowed, words(self.runner.model.lm_head.vocab_size))

    def _catch_up(self, cursors: Cursors, is_probe: bool) -> None:
        jobs, left = [], CATCH_UP_TOKENS
        for sequence, cursor in cursors.items():
            if left and (behind := len(sequence.tokens) - cursor.computed) > MOST_PENDING:
                tokens = self._known(sequence, cursor.computed, min(behind - 1, left))
                chunk = Chunk(
                    tokens, cursor.computed, sequence.blocks, 0, cursor.known, len(sequence.tokens)
                )
                jobs.append(Job(chunk, self._sampler(sequence)))
                cursor.computed, left = cursor.computed + len(tokens), left - len(tokens)
        if jobs:
            started = time.perf_counter()
            self.runner.run(jobs)
            seconds = time.perf_counter() - started
            self.probing.record_reading(seconds, CATCH_UP_TOKENS - left)
            if is_probe:
                self.probing.spend(seconds)

    def _known(self, sequence: SequenceState, start: int, count: int = MOST_PENDING) -> list[int]:
        """Tokens outside the draft model's vocabulary become 0."""
        return [t if t < self.vocab_size else 0 for t in sequence.tokens[start : start + count]]

    def _sampler(self, sequence: SequenceState) -> GuessingSampler:
        if sequence not in self._samplers:
            self._samplers[sequence] = GuessingSampler(sequence.sampler, self.vocab_size)
        self._samplers[sequence].guesses = []
        return self._samplers[sequence]


def _loss(rate: float, relative_cost: float, sequences: int, costs: Costs) -> float:
    """The seconds that a first guess for each sequence loses, on average. Negative for a gain."""
    return relative_cost * costs.plain_seconds - sequences * max(0, costs.gain(rate, 1))


def _unread(cursors: Cursors) -> int:
    """How many tokens the draft model must read to catch up."""
    behind = (len(sequence.tokens) - cursor.computed for sequence, cursor in cursors.items())
    return sum(count for count in behind if count > MOST_PENDING)
