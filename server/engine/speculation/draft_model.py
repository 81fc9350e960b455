"""Drafts with a smaller model, or a quantized copy, while its guesses are worth their cost."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import numpy as np

from corelm.model.run.batch import Chunk, Slots
from corelm.model.run.runner import Job, Runner
from corelm.model.sampling.adjustments import Table
from corelm.model.sampling.bitmask import words
from corelm.model.sampling.sampler import Sampler
from corelm.server.engine.sequence import SequenceState
from corelm.server.engine.speculation.acceptance import Acceptance, Guess
from corelm.server.engine.speculation.draft_cache import DraftCache, Place, Places
from corelm.server.engine.speculation.drafter import Costs, Drafts, moving_average

MOST_PENDING = 12  # known tokens that are read along with the first guess; more are read before it
CATCH_UP_TOKENS = 256  # in one step, so that a long prompt causes no long pause
MARGIN = 1.2  # by which the expected gain must exceed the cost of drafting
# While drafting does not pay, this share of the time goes to guesses that tell if it would again.
PROBING_SHARE = 0.01
HOPED_RATE = 0.9


class GuessingSampler(Sampler):
    """A sequence's own sampler, with the same noise, as it is if the guesses are right."""

    def __init__(self, own: Sampler, vocab_size: int) -> None:
        self.params = replace(own.params, logprobs=0, prompt_logprobs=0, logit_bias=None)
        self.raised_tokens = [token for token in own.raised_tokens if token < vocab_size]
        self.own, self.vocab_size = own, vocab_size
        self.guesses: list[int] = []

    def candidates(self, ahead: int = 0) -> int:
        return 0

    def draw(self, position: int, ahead: Sequence[int]) -> tuple[tuple[float, ...], Table]:
        settings, table = self.own.draw(position, self.guesses)
        if len(table):
            table = table[table[:, 0] < self.vocab_size]
        return (*settings[:-1], len(table)), table

    def accept(self, token_ids: Sequence[int]) -> None:
        self.guesses += token_ids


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


class ModelDrafter:
    def __init__(self, runner: Runner, cache: DraftCache, served_vocab_size: int) -> None:
        self.runner, self.cache, self.acceptance = runner, cache, Acceptance()
        self.vocab_size = min(runner.model.lm_head.vocab_size, served_vocab_size)
        self._samplers: WeakKeyDictionary[SequenceState, GuessingSampler] = WeakKeyDictionary()
        self._seconds: dict[int, float] = {}  # of a guess, by the bit length of the batch's size
        self._probe_in = 0.0  # seconds

    def draft(self, rooms: Mapping[SequenceState, int], costs: Costs) -> Drafts:
        self.acceptance.learn(rooms)
        self._probe_in -= costs.step_seconds
        if not self._pays([self.acceptance.rate] * len(rooms), costs):
            could_pay = self._pays([HOPED_RATE] * len(rooms), costs, margin=0.5)
            if self._probe_in > 0 or not could_pay:
                return {}
        started = time.perf_counter()
        with self.cache.places(list(rooms)) as places:
            self._catch_up(places)
            attempts = [
                Attempt(sequence, place, rooms[sequence], self._sampler(sequence))
                for sequence, place in places.items()
                if len(sequence.tokens) - place.computed <= MOST_PENDING
            ]
            going = attempts
            while going:
                going = self._guess(going, costs)
        for attempt in attempts:
            self.acceptance.expect(attempt.sequence, attempt.guesses)
            self.cache.keep_guesses(attempt.sequence, attempt.sampler.guesses[:-1])
        self._probe_in = (time.perf_counter() - started) / PROBING_SHARE
        return {attempt.sequence: attempt.draft for attempt in attempts}

    def _pays(self, chances: list[float], costs: Costs, margin: float = MARGIN) -> bool:
        """Whether one more guess for each sequence, with these chances, is worth making."""
        seconds = self._seconds.get(len(chances).bit_length(), 0) * margin
        return sum(max(0, costs.gain(chance)) for chance in chances) > seconds

    def _guess(self, attempts: list[Attempt], costs: Costs) -> list[Attempt]:
        """One token for each. Returns those that go on."""
        jobs, started = [*map(self._job, attempts)], time.perf_counter()
        self.runner.run(jobs)
        seconds, size = time.perf_counter() - started, len(jobs).bit_length()
        self._seconds[size] = moving_average(self._seconds.get(size, seconds), seconds, 0.8)
        going = []
        for attempt, job in zip(attempts, jobs, strict=True):
            attempt.place.computed = len(attempt.sequence.tokens)
            if job.failed or job.token_ids[0] >= self.vocab_size:
                continue
            probability = math.exp(job.scores[0].chosen.logprob)
            attempt.guesses.append(
                guess := Guess.of(job.token_ids[0], probability, job.sampler.params)
            )
            attempt.chance *= self.acceptance.chance(guess)
            if costs.gain(attempt.chance) > 0:
                attempt.draft.append(guess.token)
                going += [attempt] if len(attempt.draft) < attempt.room else []
        rate = self.acceptance.rate
        going = [attempt for attempt in going if costs.gain(attempt.chance * rate) > 0]
        return going if self._pays([attempt.chance * rate for attempt in going], costs) else []

    def _job(self, attempt: Attempt) -> Job:
        sequence, place, guesses = attempt.sequence, attempt.place, attempt.draft
        if guesses:
            source = place.known.target if len(guesses) == 1 else place.guessed
            start, slots = len(sequence.tokens) + len(guesses) - 1, Slots(source, place.guessed)
            tokens = guesses[-1:]
        else:
            start, slots, tokens = (
                place.computed,
                place.known,
                self._known(sequence, place.computed),
            )
        # Scoring the earlier tokens makes every row a wanted one, so that the step is replayed.
        chunk = Chunk(tokens, start, sequence.blocks, len(tokens), slots)
        # It follows allowed_token_ids. A guess that breaks any other rule ends the draft.
        allowed = rules.allowed if (rules := sequence.request.rules) else None
        if allowed is not None:
            allowed = np.resize(allowed, words(self.runner.model.lm_head.vocab_size))
        return Job(chunk, attempt.sampler, targets=tokens[1:], allowed=[allowed])

    def _catch_up(self, places: Places) -> None:
        jobs, left = [], CATCH_UP_TOKENS
        for sequence, place in places.items():
            if left and (behind := len(sequence.tokens) - place.computed) > MOST_PENDING:
                tokens = self._known(sequence, place.computed, min(behind - 1, left))
                chunk = Chunk(tokens, place.computed, sequence.blocks, 0, place.known)
                jobs.append(Job(chunk, self._sampler(sequence)))
                place.computed, left = place.computed + len(tokens), left - len(tokens)
        if jobs:
            self.runner.run(jobs)

    def _known(self, sequence: SequenceState, start: int, count: int = MOST_PENDING) -> list[int]:
        """A token that the draft model lacks is replaced."""
        return [t if t < self.vocab_size else 0 for t in sequence.tokens[start : start + count]]

    def _sampler(self, sequence: SequenceState) -> GuessingSampler:
        if sequence not in self._samplers:
            self._samplers[sequence] = GuessingSampler(sequence.sampler, self.vocab_size)
        self._samplers[sequence].guesses = []
        return self._samplers[sequence]
