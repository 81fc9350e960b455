"""The metrics that mean something for an encoder. Each text counts as a request."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

from prometheus_client import Counter, Histogram

from corelm.server.engine.metrics import COUNTERS, HISTOGRAMS, SECONDS, ModelMetrics
from corelm.server.engine.request import Event


class EncoderMetrics(ModelMetrics):
    def __init__(self, model_name: str, running: Sized, waiting: Mapping[Any, Sized]) -> None:
        super().__init__(model_name, running.__len__, lambda: sum(map(len, [*waiting.values()])))
        self._tokens = self.series(Counter, "prompt_tokens", COUNTERS["prompt_tokens"])
        name = "e2e_request_latency_seconds"
        self._latency = self.series(Histogram, name, HISTOGRAMS[name], buckets=SECONDS)

    def count_events(self, events: Sequence[Event]) -> None:
        self._tokens.inc(sum(len(event.request.prompts[event.choice]) for event in events))
        for event in events:
            self.count_finish(str(event.finish_reason))
            self._latency.observe(event.time - event.request.arrival)
