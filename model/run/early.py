"""Starts the next decode step before Python has dealt with the last one's tokens.

Most steps only take each sequence one token further. So when one ends, the team's other threads
begin that step, and the engine's thread joins them once its scheduler has asked for the very same
inputs. Any other call to a kernel drops the early run. That leaves nothing behind but a key and a
value past each sequence's end, in a block of its own, as a rejected draft does.
"""

from array import array
from collections.abc import Sequence
from typing import Any
from weakref import proxy

from corelm.configs.engine import BLOCK_SIZE
from corelm.model.layers import CausalLM
from corelm.model.run.batch import as_array
from corelm.model.run.replay import Outputs, Replayer
from corelm.model.run.runner import EMPTY_TABLE, Job, Runner
from corelm.ops.layer import StateSpec
from corelm.ops.runtime.recording import Inputs, Recording
from corelm.ops.sampler import NO_TOKEN, Draw
from corelm.ops.vocabulary import NO_MASK

POSITION, DRAW_SIZE = Draw._fields.index("position"), len(Draw._fields)


class EarlyRunner(Runner):
    """Before a sequence's blocks are released, call the kernels' `drop_early_run`."""

    def __init__(self, model: CausalLM) -> None:
        super().__init__(model)
        # A recurrent state is updated in place, so a step that is dropped would spoil it.
        if self.replayer and not any(isinstance(p.cache_spec, StateSpec) for p in model.walk()):
            self.replayer = EarlyReplayer(model)

    def run(self, jobs: Sequence[Job]) -> None:
        if not isinstance(replayer := self.replayer, EarlyReplayer):
            return super().run(jobs)
        replayer.may_go_on, replayer.head_start = all(map(_may_go_on, jobs)), 0
        super().run(jobs)
        self.head_start = replayer.head_start
        return None


def _may_go_on(job: Job) -> bool:
    """The next step overwrites the logits, so no one may need them."""
    chunk = job.chunk
    is_plain = type(job) is Job and job.sampler.params.logprobs is None
    has_room = chunk.start + 1 < len(chunk.blocks) * BLOCK_SIZE
    return is_plain and has_room and len(chunk.token_ids) == 1


class EarlyReplayer(Replayer):
    may_go_on, head_start = False, 0.0

    def record(self, top_k: int) -> tuple[Recording, Outputs]:
        recording, outputs = super().record(top_k)
        if type(recording) is Recording:  # only Python can call Inductor's kernels
            early = EarlyRecording(recording, outputs.tokens, self)
            self.recordings[top_k] = early, outputs._replace(tokens=early.tokens)
        return self.recordings[top_k]


class EarlyRecording(Recording):
    """`tokens` keeps a step's results while the next one runs."""

    def __init__(self, plain: Recording, results: memoryview, replayer: EarlyReplayer) -> None:
        vars(self).update(vars(plain))
        self._plain, self._results, self._replayer = plain, results, proxy(replayer)
        self.tokens = as_array("i", results.tolist())
        self._ticket: Any = None
        self._expected: Inputs = ()

    def replay(self, tokens: int, inputs: Inputs) -> None:
        kernels, replayer, ticket = self._kernels, self._replayer, self._ticket
        *_, allowed, required, _, adjustments = inputs
        is_plain = allowed is required is NO_MASK and adjustments is EMPTY_TABLE
        following = _following(inputs) if is_plain and replayer.may_go_on else None
        is_expected = is_plain and ticket and inputs == self._expected
        if is_expected and (seconds := kernels.finish_program(ticket)) >= 0:
            replayer.head_start = seconds
        else:
            self._plain.replay(tokens, inputs)
        self.tokens[:], self._ticket = self._results, None
        if following and NO_TOKEN not in (new := self.tokens[:tokens]):
            following[0][:] = new
            self._expected = following
            self._ticket = kernels.start_program(self.programs[0], tokens, following, self._plain)


def _following(inputs: Any) -> Any:
    """The next step's inputs, but for its token ids."""
    ids, positions, *layout, lengths, allowed, required, settings, adjustments = inputs
    draws = array("d", settings.tobytes())
    for place in range(POSITION, len(draws), DRAW_SIZE):
        draws[place] += 1
    ids, positions, lengths = (as_array("i", [n + 1 for n in x]) for x in (ids, positions, lengths))
    settings = as_array("d", draws, DRAW_SIZE)
    return ids, positions, *layout, lengths, allowed, required, settings, adjustments
