"""vLLM's metrics of speculative decoding."""

from functools import cache

from prometheus_client import Counter

from corelm.server.engine.metrics import Metrics

PREFIX = "spec_decode_num_"


class DraftMetrics:
    def __init__(self, metrics: Metrics) -> None:
        self._drafts = metrics.series(Counter, f"{PREFIX}drafts", "Drafts computed.")
        self._tokens = metrics.series(Counter, f"{PREFIX}draft_tokens", "Draft tokens computed.")
        about = "Draft tokens accepted"
        self._accepted = metrics.series(Counter, f"{PREFIX}accepted_tokens", f"{about}.")
        by_place = metrics.family(
            Counter, f"{PREFIX}accepted_tokens_per_pos", f"{about}, by their place.", "position"
        )
        self._accepted_at = cache(lambda place: by_place.labels(**metrics.labels, position=place))

    def count(self, tokens: int, accepted: int) -> None:
        self._drafts.inc()
        self._tokens.inc(tokens)
        self._accepted.inc(accepted)
        for place in range(tokens):
            self._accepted_at(place).inc(place < accepted)
