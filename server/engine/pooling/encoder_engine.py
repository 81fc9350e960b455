"""The engine of an encoder: it packs texts into batches, and has no cache to manage."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from tokenizers import normalizers
from torch import Tensor

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import RequestError, StartError
from corelm.configs.machine import Machine
from corelm.configs.threads import plan_threads
from corelm.model.check.at_start import sound_ops
from corelm.model.check.encoder import check_encoder
from corelm.model.encoder_replay import checked_replay
from corelm.model.encoders.base import Text
from corelm.model.load.encoder_loader import load_encoder
from corelm.model.load.encoder_plan import EncoderPlan, plan_encoder, with_weights
from corelm.model.load.memory import Footprint
from corelm.model.prepared.cache import PreparedCache
from corelm.model.restore import check_or_recall
from corelm.ops.runtime.threads import Team
from corelm.server.engine.pooling.encoder_metrics import EncoderMetrics
from corelm.server.engine.pooling.pooler import Pooler
from corelm.server.engine.pooling.sequence import NOT_FINITE, PoolingRequest
from corelm.server.engine.pooling.settings import (
    Pooling,
    read_encoder_pooling,
    with_pooling_overrides,
)
from corelm.server.engine.request import EngineRequest, Event
from corelm.server.engine.validation import RequestValidator
from corelm.server.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

STEP_SECONDS = 0.002  # a step ends with the first layer that passes this
NARROW = 512  # below this width, twice the tokens fit in the CPU's caches
DECODERS_SETTINGS = ["speculative_config", "override_generation_config"]
DECODERS_SETTINGS += ["prefix_cache_dir", "kv_cache_memory_bytes", "kv_cache_dtype"]


class EncoderEngine:
    """It is used as an Engine is. A batch takes several steps, so that others never wait long."""

    disk = None

    def __init__(
        self, settings: EngineConfig, may_pin: bool, prepared: PreparedCache, beside: Footprint
    ) -> None:
        _refuse_decoders_settings(settings)
        self.settings, self.prepared = (settings := with_pooling_overrides(settings)), prepared
        threads = plan_threads(settings.threads, Machine(), may_pin)
        plan = plan_encoder(settings, prepared)
        is_narrow = plan.config.hidden_size < NARROW and not settings.max_num_batched_tokens
        self._batch_tokens = settings.step_tokens(threads.size) * (2 if is_narrow else 1)
        pooling = read_encoder_pooling(plan, settings.pooler_config)
        length = settings.max_model_len or min(plan.cache.max_len, pooling.max_len or 1 << 30)
        classifies = pooling.is_cross_encoder and not pooling.modules
        plan = replace(plan, modules=pooling.modules, classifies=classifies)
        plan = replace(plan, cache=plan.cache._replace(max_len=length))
        plan = with_weights(plan, settings, self._batch_tokens, beside)
        self.team = Team(plan.kernels, threads)
        self.spare_bytes, self.untouched_bytes = plan.cache.spare_bytes, plan.sizes.scratch
        self.validator = RequestValidator(plan, settings, threads.size)
        if pooling.lowers_case:
            backend = self.validator.tokenizer.backend
            steps = normalizers.Lowercase(), backend.normalizer
            backend.normalizer = normalizers.Sequence([s for s in steps if s is not None])
        if pooling.is_cross_encoder:
            _check_reranker(plan, pooling, self.validator.tokenizer)
        elif (pooling.dimensions or 0) > plan.width:
            raise StartError(f"dimensions, or truncate_dim, must be from 1 to {plan.width}")
        self.pooler = Pooler(
            replace(pooling, max_len=length), self.validator, plan.width, threads.size
        )
        with torch.inference_mode():
            ops = check_or_recall(plan, partial(sound_ops, check=check_encoder))
            self.model = load_encoder(plan := replace(plan, ops=ops))
            self._replay = checked_replay(
                self.model, plan.kernels, max(4, self._batch_tokens), length
            )
        # For each open request, in the order of their turns: the texts that no batch has taken.
        self._waiting: dict[EngineRequest, deque[int]] = {}
        self._batch: list[tuple[PoolingRequest, int]] = []
        self._layers: Iterator[Tensor | None] = iter(())
        self.step_tokens = 0
        self.metrics = EncoderMetrics(settings.model_names[0], self._batch, self._waiting)
        logger.info(
            "%s %s, in %s, with C++ %s. A text has up to %d tokens.",
            settings.model,
            "reranks" if pooling.reranks else f"embeds, by {pooling.mode} pooling",
            plan.quantization or str(plan.dtype).removeprefix("torch."),
            ops.isa,
            length,
        )
        prepared.save(must_wait=bool)

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._batch)

    def add(self, request: EngineRequest) -> None:
        self._waiting[request] = deque(range(request.choices))

    def computed_tokens(self, request: EngineRequest) -> int:
        assert isinstance(request, PoolingRequest)
        return sum(len(request.prompts[choice]) for choice in [*request.vectors])

    def hold(self, request: EngineRequest, is_held: bool) -> None:
        """Its events are small, so it has nothing to wait for."""

    def abort(self, request: EngineRequest) -> None:
        self.metrics.count_finish("abort", len(self._waiting.pop(request, ())))

    def reset(self) -> None:
        self._waiting.clear()
        self._batch.clear()

    @torch.inference_mode()
    def step(self) -> list[Event]:
        if not self._batch:
            texts = [*self._take_batch()]
            self.step_tokens = sum(len(text.token_ids) for text in texts)
            replay = self._replay
            states = replay.states if replay and self.step_tokens <= replay.tokens else None
            self._layers = self.model.run(texts, self.pooler.pooling.mode, states)
        end = time.monotonic() + STEP_SECONDS
        while (vectors := next(self._layers)) is None:
            if time.monotonic() > end:
                return []
        rows = vectors.numpy().astype(np.float64)
        events = [Event(*text, finish_reason="stop") for text in self._batch]
        for (request, choice), row, event in zip(self._batch, rows, events, strict=True):
            request.vectors[choice] = row
            if not np.isfinite(row).all():
                event.finish_reason, event.error = "error", RequestError(NOT_FINITE, status=500)
        self.metrics.count_events(events)
        self._batch.clear()
        return events

    def _take_batch(self) -> Iterator[Text]:
        """Requests give a text each in turn, so a query does not wait for an index."""
        room = self._batch_tokens
        while self._waiting and len(self._batch) < self.settings.max_num_seqs:
            request = next(iter(self._waiting))
            assert isinstance(request, PoolingRequest)
            if self._batch and len(request.prompts[self._waiting[request][0]]) > room:
                return
            choice = (choices := self._waiting.pop(request)).popleft()
            if choices:
                self._waiting[request] = choices
            self._batch.append((request, choice))
            room -= len(request.prompts[choice])
            yield Text(request.prompts[choice], request.token_types[choice])


def _refuse_decoders_settings(settings: EngineConfig) -> None:
    defaults = EngineConfig(model=settings.model)
    for name in DECODERS_SETTINGS:
        if getattr(settings, name) != getattr(defaults, name):
            raise StartError(f"an encoder has no use for --{name.replace('_', '-')}: leave it out")


def _check_reranker(plan: EncoderPlan, pooling: Pooling, tokenizer: Tokenizer) -> None:
    if plan.width != 1:
        raise StartError(f"a reranker has one label, and this classifier has {plan.width}")
    if pooling.dimensions:
        raise StartError("a reranker's score has no dimensions: leave that setting out")
    if plan.family.has_token_types and tokenizer.spec.gives_token_types:
        given = 1 + max(tokenizer.backend.encode("a", "a").type_ids, default=0)
        if 0 < (known := plan.config.source.type_vocab_size) < given:
            raise StartError(
                f"the tokenizer gives {given} token types, and type_vocab_size is {known}: use the "
                "model's own tokenizer, or take token_type_ids out of its model_input_names"
            )
