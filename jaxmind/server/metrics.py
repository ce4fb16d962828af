"""The server's and the engine's figures, for Prometheus."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 600)
_ENGINE_GAUGES = {
    "active_seqs": "Sequences running.",
    "waiting_seqs": "Sequences waiting for the scheduler.",
    "total_blocks": "Blocks in the KV pool.",
    "active_blocks": "Blocks that a sequence holds.",
    "cached_blocks": "Blocks kept for a prefix hit.",
    "free_blocks": "Blocks unused.",
}
_ENGINE_COUNTERS = {
    "preemptions": "Sequences put back for lack of pages.",
    "prefix_hit_tokens": "Prompt tokens that needed no computing.",
    "compilations": "Programs compiled or loaded.",
    "draft_tokens": "Drafts that speculation has verified.",
    "accepted_draft_tokens": "Drafts that speculation has accepted.",
}


class ServerMetrics(Collector):
    def __init__(self, llm: "LLM", admitted: Callable[[], int]) -> None:
        self._llm = llm
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self.requests = Counter(
            "jaxmind_requests", "Completion requests ended.", ["path", "status"], registry=registry
        )
        self.prompt_tokens = Counter("jaxmind_prompt_tokens", "Tokens read.", registry=registry)
        self.generated_tokens = Counter(
            "jaxmind_generated_tokens", "Tokens generated.", registry=registry
        )
        self.first_token_seconds = self._timer("first_token", "From arrival to a stream's start.")
        self.request_seconds = self._timer("request", "From arrival to the end of a success.")
        Gauge(
            "jaxmind_admitted_seqs", "Sequences counted against the queue.", registry=registry
        ).set_function(admitted)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        engine = self._llm.metrics()
        for name, meaning in _ENGINE_GAUGES.items():
            yield GaugeMetricFamily(f"jaxmind_{name}", meaning, engine[name])
        for name, meaning in _ENGINE_COUNTERS.items():
            yield CounterMetricFamily(f"jaxmind_{name}", meaning, engine[name])

    def _timer(self, name: str, meaning: str) -> Histogram:
        return Histogram(
            f"jaxmind_{name}_seconds", meaning, buckets=_SECONDS, registry=self._registry
        )
