"""Several models on one thread and its team: the main one, and those of --pooling-model."""

import time
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from types import SimpleNamespace

from prometheus_client import Metric

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import EncoderError, StartError
from corelm.configs.machine import Machine
from corelm.configs.pooling_models import pooling_models
from corelm.model.load.memory import NOTHING, Footprint
from corelm.model.prepared.cache import PreparedCache
from corelm.server.engine.engine import Engine
from corelm.server.engine.pooling.encoder_engine import EncoderEngine
from corelm.server.engine.request import EngineRequest, Event

Member = Engine | EncoderEngine


class EngineGroup:
    """It is used as an Engine is, and its attributes are those of the main model.

    Each step goes to the busy model that has had the least time, and a model that was idle starts
    level with the others. So a new chat waits for one step of another model at most.
    """

    def __init__(self, settings: EngineConfig, may_pin: bool, prepared: PreparedCache) -> None:
        others: list[Member] = []
        reserved = NOTHING
        for own in pooling_models(settings):
            try:
                others.append(_start(own, False, PreparedCache(own), reserved, is_main=False))
            except StartError as error:
                raise StartError(f"--pooling-model {own.model}: {error}") from error
            reserved = reserved._replace(scratch=reserved.scratch + others[-1].untouched_bytes)
        # It comes last, because it pins the threads, and its cache takes what memory is left.
        main = _start(replace(settings, pooling_model=()), may_pin, prepared, reserved)
        self.members = [main, *others]
        self.team, self.validator, self.pooler = main.team, main.validator, main.pooler
        self.disk, self.spare_bytes, self.step_tokens = main.disk, main.spare_bytes, 0
        self.metrics = SimpleNamespace(registry=self)
        self._seconds = dict.fromkeys(self.members, 0.0)

    @property
    def is_idle(self) -> bool:
        return all(member.is_idle for member in self.members)

    def add(self, request: EngineRequest) -> None:
        self._member_for(request).add(request)

    def computed_tokens(self, request: EngineRequest) -> int:
        return self._member_for(request).computed_tokens(request)

    def hold(self, request: EngineRequest, is_held: bool) -> None:
        self._member_for(request).hold(request, is_held)

    def abort(self, request: EngineRequest) -> None:
        self._member_for(request).abort(request)

    def reset(self) -> None:
        for member in self.members:
            member.reset()

    def step(self) -> list[Event]:
        """A model that can compute nothing now passes its turn on, and saves none of it up."""
        for member in sorted(self._busy(), key=self._seconds.__getitem__):
            started, events = time.monotonic(), member.step()
            self.step_tokens = member.step_tokens
            if self.step_tokens:
                for other in self.members:
                    self._seconds[other] = max(self._seconds[other], self._seconds[member])
                self._seconds[member] += time.monotonic() - started
                return events
        return []

    def collect(self) -> Iterator[Metric]:
        """For Prometheus, which wants all samples of a name together."""
        merged: dict[str, Metric] = {}
        for member in self.members:
            for family in member.metrics.registry.collect():
                if family.name not in merged:
                    merged[family.name] = copy(family)
                elif not family.name.endswith("_info"):  # it has no label for the model
                    merged[family.name].samples = merged[family.name].samples + family.samples
        yield from merged.values()

    def _busy(self) -> list[Member]:
        return [member for member in self.members if not member.is_idle]

    def _member_for(self, request: EngineRequest) -> Member:
        pooler = getattr(request, "pooler", self.pooler)
        return next(member for member in self.members if member.pooler is pooler)


AnyEngine = Member | EngineGroup


def members_of(engine: AnyEngine) -> list[Member]:
    return engine.members if isinstance(engine, EngineGroup) else [engine]


def start_engine(
    settings: EngineConfig, may_pin: bool = False, prepared: PreparedCache | None = None
) -> AnyEngine:
    prepared = prepared or PreparedCache(settings).read_ahead()
    if settings.pooling_model:
        return EngineGroup(settings, may_pin, prepared)
    return _start(settings, may_pin, prepared, NOTHING)


def _start(
    settings: EngineConfig,
    may_pin: bool,
    prepared: PreparedCache,
    beside: Footprint,
    is_main: bool = True,
) -> Member:
    try:
        return Engine(
            settings if is_main else _with_small_cache(settings), may_pin, prepared, beside
        )
    except EncoderError:
        pass
    return EncoderEngine(settings, may_pin, prepared, beside)


def _with_small_cache(settings: EngineConfig) -> EngineConfig:
    """By default, a decoder would plan to take half of the free memory."""
    size = settings.kv_cache_memory_bytes or min(1 << 30, Machine().free_memory() // 8)
    return replace(settings, kv_cache_memory_bytes=size)
