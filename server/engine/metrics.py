"""Prometheus metrics under vLLM's names and labels, so that its dashboards work."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from corelm.configs.engine import BLOCK_SIZE
from corelm.server.engine.request import EngineRequest, Event
from corelm.server.engine.schedule.scheduler import Scheduler

SECONDS = [step * 10.0**power for power in range(-2, 3) for step in (1, 1.5, 2.5, 5, 7.5)]
TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
REASONS = "stop", "length", "abort", "error"

COUNTERS = {
    "prompt_tokens": "Prompt tokens, cached ones included.",
    "generation_tokens": "Tokens generated.",
    "num_preemptions": "Sequences preempted for lack of KV cache.",
    "prefix_cache_queries": "Prompt tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens found in the prefix cache.",
}
HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "Between two tokens.",
    "request_time_per_output_token_seconds": "A request's mean time between two tokens.",
    "e2e_request_latency_seconds": "From arrival to the last token.",
    "request_queue_time_seconds": "From arrival to the first step.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_inference_time_seconds": "From the first step to the last token.",
    "request_prompt_tokens": "A request's prompt tokens.",
    "request_generation_tokens": "A request's generated tokens.",
    "request_max_num_generation_tokens": "The longest output among a prompt's n sequences.",
}


@dataclass
class Timeline:
    """When things happened to a sequence, by time.monotonic. Zero means not yet."""

    arrival: float
    started: float = 0
    first_token: float = 0
    last_token: float = 0
    tokens: int = 0


class ModelMetrics:
    """Those that encoders have too."""

    def __init__(self, name: str, running: Callable[[], int], waiting: Callable[[], int]) -> None:
        self.registry, self.labels = CollectorRegistry(), {"model_name": name, "engine": "0"}
        finishes = self.family(Counter, "request_success", "Sequences ended.", "finished_reason")
        self._series = {r: finishes.labels(**self.labels, finished_reason=r) for r in REASONS}
        self.series(Gauge, "num_requests_running", "Sequences running.").set_function(running)
        self.series(Gauge, "num_requests_waiting", "Sequences waiting.").set_function(waiting)

    def family(self, kind: Any, name: str, about: str, *labels: str, **options: Any) -> Any:
        names = [*self.labels, *labels]
        return kind(f"vllm:{name}", about, names, registry=self.registry, **options)

    def series(self, kind: Any, name: str, about: str, **options: Any) -> Any:
        return self.family(kind, name, about, **options).labels(**self.labels)

    def count_finish(self, reason: str, count: int = 1) -> None:
        self._series[reason].inc(count)


class Metrics(ModelMetrics):
    def __init__(self, model_name: str, scheduler: Scheduler[Any]) -> None:
        super().__init__(model_name, lambda: len(scheduler.running), lambda: len(scheduler.waiting))
        self._scheduler, self._preemptions = scheduler, 0
        # For each prompt of an open request, the output lengths of its finished sequences.
        self._lengths: WeakKeyDictionary[EngineRequest, dict[int, list[int]]] = WeakKeyDictionary()
        self._series |= {name: self.series(Counter, name, text) for name, text in COUNTERS.items()}
        for name, about in HISTOGRAMS.items():
            buckets = SECONDS if name.endswith("seconds") else TOKENS
            self._series[name] = self.series(Histogram, name, about, buckets=buckets)
        usage = self.series(Gauge, "kv_cache_usage_perc", "Blocks in use, 0 to 1.")
        usage.set_function(scheduler.usage)
        info = {
            "engine": "0",
            "block_size": BLOCK_SIZE,
            "num_gpu_blocks": scheduler.pool.size,
            "enable_prefix_caching": scheduler.caches_prefixes,
        }
        name, about = "vllm:cache_config_info", "The KV cache's settings."
        Gauge(name, about, [*info], registry=self.registry).labels(**info).set(1)

    def count_event(self, event: Event, times: Timeline, now: float) -> None:
        series = self._series
        prompt_index = event.choice // event.request.params.n
        prompt_tokens = len(event.request.prompts[prompt_index])
        if new_preemptions := self._scheduler.preemptions - self._preemptions:
            series["num_preemptions"].inc(new_preemptions)
            self._preemptions += new_preemptions
        series["generation_tokens"].inc(len(event.token_ids))
        if times.first_token:
            series["inter_token_latency_seconds"].observe(now - times.last_token)
        else:
            times.first_token = now
            series["time_to_first_token_seconds"].observe(now - times.arrival)
            series["prompt_tokens"].inc(prompt_tokens)
            series["prefix_cache_queries"].inc(prompt_tokens * self._scheduler.caches_prefixes)
            series["prefix_cache_hits"].inc(event.cached_tokens)
        times.last_token = now
        times.tokens += len(event.token_ids)
        if not event.finish_reason:
            return
        self.count_finish(event.finish_reason)
        decode = now - times.first_token
        for name, value in {
            "request_time_per_output_token_seconds": decode / max(1, times.tokens - 1),
            "e2e_request_latency_seconds": now - times.arrival,
            "request_queue_time_seconds": times.started - times.arrival,
            "request_prefill_time_seconds": times.first_token - times.started,
            "request_decode_time_seconds": decode,
            "request_inference_time_seconds": now - times.started,
            "request_prompt_tokens": prompt_tokens,
            "request_generation_tokens": times.tokens,
        }.items():
            series[name].observe(value)
        lengths = self._lengths.setdefault(event.request, {}).setdefault(prompt_index, [])
        lengths.append(times.tokens)
        if len(lengths) == event.request.params.n:  # to vLLM, each prompt is a request
            series["request_max_num_generation_tokens"].observe(max(lengths))
