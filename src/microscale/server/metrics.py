"""The server's Prometheus metrics."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ..models.engine.requests import Request, Token

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)


class Metrics:
    def __init__(self, sequences: Callable[[], float]) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"microscale_{name}", meaning, labels, registry=registry)

        self.requests = counter("requests", "Requests; status 499 is a client that left.", "status")
        self._prompt = counter("prompt_tokens", "Tokens in prompts, once for each answer.")
        self._cached = counter("cached_prompt_tokens", "Those that were not prefilled again.")
        self._generated = counter("generated_tokens", "Tokens in answers.")
        self.first_token_seconds = Histogram(
            "microscale_time_to_first_token_seconds",
            "From a request's arrival to its first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        meaning = "Answers that are running or waiting in the engine."
        Gauge("microscale_sequences", meaning, registry=registry).set_function(sequences)

    def count(self, request: Request, token: Token) -> None:
        self._generated.inc(request.max_new_tokens > 0)
        if token.position <= len(request.prompt):
            self._prompt.inc(len(request.prompt))
            self._cached.inc(token.reused)
