"""Prometheus metrics, under vLLM's names. A scrape reads the engine without waiting for a step."""

from collections.abc import Iterator
from collections.abc import Sequence as Items
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline.engine.engine import Engine
from paceline.engine.sequence import Sequence

_PREFIX = "paceline:"
_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class Metrics:
    def __init__(self, engine: Engine, model: str) -> None:
        self.registry, self._model = CollectorRegistry(), model
        self.registry.register(_EngineCollector(engine, model))
        ProcessCollector(registry=self.registry)
        self._ends = self._counter("request_success", "Replies that ended.", "finished_reason")
        self._responses = self._counter("http_responses", "Responses of any endpoint.", "status")
        self._first_token = self._histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token.", _SECONDS
        )
        self._per_token = self._histogram(
            "request_time_per_output_token_seconds", "A reply's mean after the first.", _SECONDS
        )
        self._latency = self._histogram(
            "e2e_request_latency_seconds", "From a request's arrival to its last token.", _SECONDS
        )
        self._prompt = self._histogram("request_prompt_tokens", "Lengths of prompts.", _TOKENS)
        self._reply = self._histogram("request_generation_tokens", "Lengths of replies.", _TOKENS)

    def observe(self, finished: Sequence) -> None:
        received = finished.submitted_at
        self._ends.labels(self._model, finished.finish_reason).inc()
        self._first_token.observe(finished.first_token_at - received)
        self._latency.observe(finished.last_token_at - received)
        if later := finished.generated - 1:
            self._per_token.observe((finished.last_token_at - finished.first_token_at) / later)
        self._prompt.observe(finished.prompt_length)
        self._reply.observe(finished.generated)

    def count_unfinished(self, reason: str, replies: int) -> None:
        self._ends.labels(self._model, reason).inc(replies)

    def counting_responses(self, app: ASGIApp) -> ASGIApp:
        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            async def send_counted(message: Message) -> None:
                if message["type"] == "http.response.start":
                    self._responses.labels(self._model, int(message["status"])).inc()
                await send(message)

            await app(scope, receive, send_counted)

        return counted

    def _counter(self, name: str, text: str, label: str) -> Counter:
        return Counter(_PREFIX + name, text, ["model_name", label], registry=self.registry)

    def _histogram(self, name: str, text: str, buckets: Items[float]) -> Histogram:
        options: dict[str, Any] = {"buckets": buckets, "registry": self.registry}
        return Histogram(_PREFIX + name, text, ["model_name"], **options).labels(self._model)


class _EngineCollector(Collector):
    def __init__(self, engine: Engine, model: str) -> None:
        self._engine, self._model = engine, model

    def collect(self) -> Iterator[Metric]:
        scheduler, pool, totals = self._engine.scheduler, self._engine.pool, self._engine.counters
        drafted, accepted = totals.drafted_per_position.copy(), totals.accepted_per_position.copy()
        gauges = [
            ("num_requests_running", "Replies that share the steps.", len(scheduler.running)),
            ("num_requests_waiting", "Replies in the queue.", len(scheduler.waiting)),
            ("kv_cache_usage_perc", "Share of pages in use.", 1 - pool.available / pool.size),
        ]
        counters = [
            ("prompt_tokens", "Tokens of prompts, cached or not.", totals.prompt_tokens),
            ("generation_tokens", "Tokens of replies.", totals.generated_tokens),
            ("prefix_cache_queries", "Tokens looked for in the cache.", totals.prompt_tokens),
            ("prefix_cache_hits", "Tokens found in the cache.", totals.cached_tokens),
            ("num_preemptions", "Times that a reply gave up its pages.", totals.preemptions),
            ("spec_decode_num_drafts", "Rounds: one for each reply in each step.", totals.rounds),
            ("spec_decode_num_draft_tokens", "Guesses drafted.", drafted.total()),
            ("spec_decode_num_verified_tokens", "Guesses that the model checked.", drafted.total()),
            ("spec_decode_num_accepted_tokens", "Guesses that stood.", accepted.total()),
        ]
        for kind, values in (GaugeMetricFamily, gauges), (CounterMetricFamily, counters):
            for name, text, value in values:
                family = kind(_PREFIX + name, text, labels=["model_name"])
                family.add_metric([self._model], value)
                yield family
        positions = range(max(len(drafted), 1))
        yield self._by_position("verified", [drafted[position] for position in positions])
        yield self._by_position("accepted", [accepted[position] for position in positions])

    def _by_position(self, kind: str, counts: list[int]) -> Metric:
        family = CounterMetricFamily(
            f"{_PREFIX}spec_decode_num_{kind}_tokens_per_pos",
            f"Guesses {kind}, by depth from zero.",
            labels=["model_name", "position"],
        )
        for position, count in enumerate(counts):
            family.add_metric([self._model, str(position)], count)
        return family
