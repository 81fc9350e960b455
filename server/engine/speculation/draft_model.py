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
from corelm.model.sampling.bitmask import words
from corelm.ops.sampler import NO_TOKEN
from corelm.server.engine.sequence import SequenceState
from corelm.server.engine.speculation.acceptance import Acceptance, Guess
from corelm.server.engine.speculation.costs import Costs, timed_average
from corelm.server.engine.speculation.draft_cache import DraftCache, Place, Places
from corelm.server.engine.speculation.drafter import Drafts
from corelm.server.engine.speculation.guessing_sampler import GuessingSampler
from corelm.server.engine.speculation.lookup import PromptLookup
from corelm.server.engine.speculation.probing import ProbingBudget

MOST_PENDING = 12  # known tokens that are read along with the first guess; more are read before it
CATCH_UP_TOKENS = 256  # in one step, so that a long prompt causes no long pause
MARGIN = 1.2  # by which the expected gain of a first guess must exceed its cost
HOPED_RATE = 0.9  # unless drafting would pay at this rate, it is not even probed

logger = logging.getLogger(__name__)


@dataclass
class Attempt:
    """One sequence's drafting in one step."""

    sequence: SequenceState
    place: Place
    room: int
    sampler: GuessingSampler
    guesses: list[Guess] = field(default_factory=list)
    draft: list[int] = field(default_factory=list)  # the guesses that are worth checking
    chance: float = 1  # that all are right

    def gain(self, chance: float, costs: Costs) -> float:
        """Of one more guess, which has this chance if the others are right."""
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

    def draft(self, rooms: Mapping[SequenceState, int], costs: Costs) -> Drafts:
        self.acceptance.learn(rooms)
        loss = _loss(self.acceptance.rate, MARGIN * self._relative_cost, len(rooms), costs)
        hoped_cost = min(self._relative_cost, self._relative_size)
        could_pay = _loss(HOPED_RATE, hoped_cost, len(rooms), costs) < 0
        self.probing.save(costs.plain_seconds, is_drafting=loss <= 0)
        if loss > 0 and not (could_pay and self.probing.affords(loss, 0)):
            return {}
        with self.cache.places(list(rooms)) as places:
            if loss > 0 and not self.probing.affords(loss, _unread(places)):
                return {}
            self._catch_up(places, is_probe=loss > 0)
            attempts = [
                Attempt(sequence, place, rooms[sequence], self._sampler(sequence))
                for sequence, place in places.items()
                if len(sequence.tokens) - place.computed <= MOST_PENDING
            ]
            going = attempts
            while going:
                going = self._guess(going, costs)
        if attempts and loss > 0:
            self.probing.spend(loss)
        for attempt in attempts:
            self.acceptance.expect(attempt.sequence, attempt.guesses)
            self.cache.keep_guesses(attempt.sequence, attempt.sampler.guesses[:-1])
        return {attempt.sequence: attempt.draft for attempt in attempts}

    def _guess(self, attempts: list[Attempt], costs: Costs) -> list[Attempt]:
        """One step of the draft model. Returns the attempts that go on."""
        started = time.perf_counter()
        # A second row costs next to nothing, but not a second one for each of many sequences.
        jobs = [self._job(attempt, takes_hint=len(attempts) == 1) for attempt in attempts]
        self.runner.run(jobs)
        if len(jobs) == costs.sequences:
            cost = (time.perf_counter() - started) / costs.plain_seconds
            self._relative_cost = timed_average(self._relative_cost, cost, 0.9)
        going, rate = [], self.acceptance.rate
        for attempt, job in zip(attempts, jobs, strict=True):
            attempt.place.computed = len(attempt.sequence.tokens)
            if self._extend(attempt, job, costs) and attempt.gain(rate, costs) > 0:
                going.append(attempt)
        gain = sum(attempt.gain(rate, costs) for attempt in going)
        return going if gain > self._relative_cost * costs.plain_seconds else []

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
        return not job.failed and len(attempt.draft) < attempt.room

    def _job(self, attempt: Attempt, takes_hint: bool) -> Job:
        sequence, place, guesses = attempt.sequence, attempt.place, attempt.draft
        if guesses:
            source = place.known.target if len(guesses) == 1 else place.guessed
            start, slots = len(sequence.tokens) + len(guesses) - 1, Slots(source, place.guessed)
            tokens = guesses[-1:]
        else:
            start, slots = place.computed, place.known
            tokens = self._known(sequence, start)
        hint = []
        if self.hints and takes_hint and len(guesses) + 2 <= attempt.room:
            hint = [t for t in self.hints.hint(sequence, guesses) if t < self.vocab_size]
        # Scoring the earlier tokens makes every row a wanted one, so that the step is replayed.
        chunk = Chunk(tokens + hint, start, sequence.blocks, len(tokens + hint), slots)
        # It follows allowed_token_ids. A guess that breaks any other rule ends the draft.
        allowed = rules.allowed if (rules := sequence.request.rules) else None
        if allowed is not None:
            allowed = np.resize(allowed, words(self.runner.model.lm_head.vocab_size))
        return Job(chunk, attempt.sampler, tokens[1:], hint, [allowed] * (1 + len(hint)))

    def _catch_up(self, places: Places, is_probe: bool) -> None:
        jobs, left = [], CATCH_UP_TOKENS
        for sequence, place in places.items():
            if left and (behind := len(sequence.tokens) - place.computed) > MOST_PENDING:
                tokens = self._known(sequence, place.computed, min(behind - 1, left))
                chunk = Chunk(
                    tokens, place.computed, sequence.blocks, 0, place.known, len(sequence.tokens)
                )
                jobs.append(Job(chunk, self._sampler(sequence)))
                place.computed, left = place.computed + len(tokens), left - len(tokens)
        if jobs:
            started = time.perf_counter()
            self.runner.run(jobs)
            seconds = time.perf_counter() - started
            self.probing.record_reading(seconds, CATCH_UP_TOKENS - left)
            if is_probe:
                self.probing.spend(seconds)

    def _known(self, sequence: SequenceState, start: int, count: int = MOST_PENDING) -> list[int]:
        """A token that the draft model lacks is replaced."""
        return [t if t < self.vocab_size else 0 for t in sequence.tokens[start : start + count]]

    def _sampler(self, sequence: SequenceState) -> GuessingSampler:
        if sequence not in self._samplers:
            self._samplers[sequence] = GuessingSampler(sequence.sampler, self.vocab_size)
        self._samplers[sequence].guesses = []
        return self._samplers[sequence]


def _loss(rate: float, relative_cost: float, sequences: int, costs: Costs) -> float:
    """The seconds that a first guess for each sequence loses, on average. Negative if it pays."""
    return relative_cost * costs.plain_seconds - sequences * max(0, costs.gain(rate, 1))


def _unread(places: Places) -> int:
    """The tokens that need catching up on."""
    behind = (len(sequence.tokens) - place.computed for sequence, place in places.items())
    return sum(count for count in behind if count > MOST_PENDING)
