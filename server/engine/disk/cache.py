"""Extends the prefix cache to a folder. The scheduler finds only what is in memory, as ever.

Before a sequence starts, the folder's part of its prefix is read into free slots and published.
After each step, the slots that its sequences have completed are handed to the writer.
"""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from weakref import WeakKeyDictionary

import numpy as np

from corelm.configs.engine import BLOCK_SIZE, EngineConfig
from corelm.model.layers import CausalLM
from corelm.model.load.plan import ModelPlan
from corelm.server.engine.disk.folder import PrefixFolder
from corelm.server.engine.disk.names import extend_names, hash_of, model_name
from corelm.server.engine.disk.tiers import SideTier, Tier, find_tiers
from corelm.server.engine.disk.writer import Unsaved, Writer
from corelm.server.engine.schedule.blocks import Prefix
from corelm.server.engine.schedule.recurrent import RecurrentScheduler
from corelm.server.engine.schedule.scheduler import Scheduler
from corelm.server.engine.schedule.token_budget import STEP_SECONDS
from corelm.server.engine.sequence import SequenceState

# A recurrent state is also kept at each multiple of this, for prompts that share only a beginning.
SNAPSHOT_TOKENS = 1024
READS_PER_THREAD = 32  # between two looks at the clock
TURN_SECONDS = 10  # longer than a step. A sequence that is not called again so soon loses its turn.
MOST_THREADS = 8
TASK_BYTES = 8 << 20
DEPTH_NS = 1000  # each block's file is made this much older, so that a prefix outlasts its sequel


@dataclass(eq=False)
class Chain:
    """A sequence's prefixes, by their number of blocks."""

    names: list[bytes]
    serials: list[Prefix]  # of those that have been handed to the writer
    time_ns: int
    hits: int = 0  # the blocks that it found cached
    reply_state: int = 0  # the last snapshot within its reply, which a later one would replace
    is_restored: bool = False


class DiskCache:
    """Only the engine's thread may use it, but for `finish`."""

    def __init__(self, settings: EngineConfig) -> None:
        self.folder = PrefixFolder(str(settings.prefix_cache_dir), settings.prefix_cache_size)
        self._writer = Writer(self.folder)
        self._chains: WeakKeyDictionary[SequenceState, Chain] = WeakKeyDictionary()
        self._reading_seconds = 0.0  # since the last step
        # A prefix that is partly read is not in use yet, so reading another could evict it.
        self._unfinished: Chain | None = None
        self._turn_ends = 0.0

    def start(
        self, plan: ModelPlan, model: CausalLM, scheduler: Scheduler[SequenceState], threads: int
    ) -> None:
        self._model_name, self._scheduler = model_name(plan, model), scheduler
        self._blocks, self._side = find_tiers(model, scheduler)
        self._states = scheduler.states if isinstance(scheduler, RecurrentScheduler) else None
        self._threads = min(threads, MOST_THREADS)
        self._readers = ThreadPoolExecutor(self._threads, "prefix-reader")
        scheduler.restore = self._restore
        if self._states:
            self._states.snapshot_tokens = SNAPSHOT_TOKENS
        for tier in filter(None, (self._blocks, self._side)):
            tier.pool.evicting = partial(self._writer.evicting, tier)

    def finish(self) -> None:
        """Waits until all is saved."""
        self._writer.finish()

    def after_step(self, sequences: Iterable[SequenceState]) -> None:
        self._reading_seconds = 0
        if self._states:
            self._states.end_step()  # which publishes the step's snapshots
        self._writer.keep([item for sequence in sequences for item in self._completed(sequence)])
        if not self._scheduler.groups:
            self._writer.may_start.set()

    def _chain(self, sequence: SequenceState) -> Chain:
        chain, first = self._chains.get(sequence), sequence.first_prefix
        if chain is None or chain.serials[0] != first:  # under LongRoPE, that may change
            chain = Chain([hash_of(self._model_name, first)], [first], time.time_ns())
            self._chains[sequence] = chain
        return chain

    def _completed(self, sequence: SequenceState) -> Iterator[Unsaved]:
        """At its first step this includes its cache hits, whose files so count as used."""
        chain = self._chain(sequence)
        chain.is_restored, done = False, len(chain.serials) - 1
        chain.hits = (sequence.cached_tokens or 0) // BLOCK_SIZE
        has_ended = not sequence.blocks
        rest = sequence.tokens[done * BLOCK_SIZE : None if has_ended else sequence.computed + 1]
        for count, (block, serial) in enumerate(
            self._blocks.pool.match(rest, chain.serials[-1]), done + 1
        ):
            extend_names(chain.names, sequence.tokens, count)
            chain.serials.append(serial)
            yield _unsaved(self._blocks, block, chain, count)
            if self._states and count * BLOCK_SIZE > sequence.prompt_length:
                chain.reply_state = count
            else:
                yield from self._side_slot(chain, count)
        if chain.reply_state and has_ended:
            yield from self._side_slot(chain, chain.reply_state)

    def _side_slot(self, chain: Chain, count: int) -> Iterator[Unsaved]:
        if self._side and (slot := self._side.pool.find(chain.serials[count])) is not None:
            yield _unsaved(self._side, slot, chain, count)

    def _restore(self, sequence: SequenceState) -> bool:
        """False if it must be called again in the next step, so that others do not wait long."""
        chain, pool, tokens = self._chain(sequence), self._blocks.pool, sequence.tokens
        self._writer.may_start.clear()
        if chain.is_restored or not sequence.reads_prefix_cache:
            return True
        hits = [*pool.match(tokens, sequence.first_prefix)]
        shared = sum(pool.users(block) > 0 for block, _ in hits)
        if math.ceil(len(tokens) / BLOCK_SIZE) - shared > pool.free:
            return True  # it cannot start yet
        chain.serials, chain.reply_state = chain.serials[:1], 0  # a preemption may have lost them
        extend_names(chain.names, tokens, (len(tokens) - 1) // BLOCK_SIZE)
        held = [block for block, _ in hits]
        serials: list[Prefix] = [sequence.first_prefix, *(serial for _, serial in hits)]
        for block in held:
            pool.share(block)
        chain.is_restored = self._read_blocks(chain, tokens, held, serials)
        if chain.is_restored and self._unfinished is chain:
            self._unfinished = None
        pool.release(held)
        if chain.is_restored and self._side:
            self._read_side(self._side, chain.names, serials)
        return chain.is_restored

    def _read_blocks(
        self, chain: Chain, tokens: list[int], held: list[int], serials: list[Prefix]
    ) -> bool:
        """Adds to `held` and `serials`. False if the step's time ran out, or it is not its turn."""
        tier, most = self._blocks, (len(tokens) - 1) // BLOCK_SIZE
        while wanted := self._on_disk(
            chain.names[len(serials) : most + 1][: READS_PER_THREAD * self._threads]
        ):
            if self._unfinished not in (None, chain) and time.monotonic() < self._turn_ends:
                return False
            self._unfinished, self._turn_ends = chain, time.monotonic() + TURN_SECONDS
            if self._reading_seconds > STEP_SECONDS:
                self._reading_seconds = 0
                return False
            started, blocks = time.monotonic(), tier.pool.allocate(len(wanted))
            are_sound = self._read(tier, wanted, blocks)
            held += blocks
            self._reading_seconds += time.monotonic() - started
            for block, is_sound in zip(blocks, are_sound, strict=True):
                if not is_sound:
                    return True
                end = len(serials) * BLOCK_SIZE
                serials.append(
                    tier.pool.publish(block, serials[-1], tokens[end - BLOCK_SIZE : end])
                )
        return True

    def _on_disk(self, names: list[bytes]) -> list[bytes]:
        return [*takewhile(lambda name: self.folder.has(self._blocks.file_name(name)), names)]

    def _read_side(self, tier: SideTier, names: list[bytes], serials: list[Prefix]) -> None:
        """Gives the longest prefix that it can the slots that it needs to go on."""
        end = count = len(serials) - 1
        while count > end - tier.reach(end) and count:
            count -= 1
            is_cached = tier.pool.find(serials[count + 1]) is not None
            if not (is_cached or self.folder.has(tier.file_name(names[count + 1]))):
                end = count
        found = {n: tier.pool.find(serials[n]) for n in range(count + 1, end + 1)}
        held = [slot for slot in found.values() if slot is not None]
        for slot in held:
            tier.pool.share(slot)
        missing = [n for n, slot in found.items() if slot is None]
        slots = tier.pool.allocate(len(missing)) if len(missing) <= tier.pool.free else []
        are_sound = self._read(tier, [names[n] for n in missing], slots)
        for n, slot, is_sound in zip(missing, slots, are_sound, strict=False):
            if is_sound:
                tier.pool.publish(slot, serials[n], ())
        tier.pool.release(held + slots)

    def _read(self, tier: Tier, names: Sequence[bytes], slots: Sequence[int]) -> list[bool]:
        """Whether each was sound. A task takes several, as each copy hands over Python's lock."""
        count = max(1, min(TASK_BYTES // (1 + tier.slot_bytes), len(slots) // self._threads))

        def read(start: int) -> list[bool]:
            own = slots[start : start + count]
            contents = np.empty((len(own), tier.slot_bytes), np.uint8)
            files = zip(map(tier.file_name, names[start:]), contents, strict=False)
            are_sound = [self.folder.read(name, content.data) for name, content in files]
            tier.scatter(own, contents)
            return are_sound

        return [
            each for run in self._readers.map(read, range(0, len(slots), count)) for each in run
        ]


def _unsaved(tier: Tier, slot: int, chain: Chain, count: int) -> Unsaved:
    name, time_ns = tier.file_name(chain.names[count]), chain.time_ns - DEPTH_NS * count
    return Unsaved(tier, slot, name, time_ns, is_new=count > chain.hits)
