"""What the routes share: the model's engines, the limits, and the count of answers in the queue."""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from ..models.adapters import select_adapter
from ..models.engine.requests import Request
from ..models.engine.rope import context_length
from ..models.engine.runner import PagedRunner
from ..models.engine.scheduler import Engine
from .errors import ApiError
from .jobs import Job, Planner
from .metrics import Metrics
from .worker import Event, Ticket, Worker

_TOKENS_WITHOUT_CONTEXT = 32768  # For a model that states no limit, such as Mamba.


class Limits(NamedTuple):
    tokens: int  # In a prompt and one answer.
    queue: int  # Answers that are running or waiting.
    body_bytes: int
    kv_cache_bytes: int | None = None


def token_limit(config: Any, wanted: int | None) -> int:
    context = context_length(config)
    if wanted is not None and wanted > context:
        raise ValueError(f"--max-tokens is {wanted}, but the model's context is {context}")
    return wanted or (int(context) if math.isfinite(context) else _TOKENS_WITHOUT_CONTEXT)


class Service:
    """`names` are the model's, and then its adapters'. Each has an engine and a KV cache."""

    def __init__(self, model: Any, tokenizer: Any, names: list[str], limits: Limits) -> None:
        self.tokenizer, self.names, self.limits = tokenizer, names, limits
        self.created, self._queued = int(time.time()), 0
        self.planner = Planner(model, tokenizer, limits.tokens)
        self._planning = ThreadPoolExecutor(1, "planner")

        @functools.lru_cache(maxsize=1)  # A switch visits every module, so skip a repeated one.
        def select(index: int) -> None:
            if len(names) > 1:
                select_adapter(model, index - 1 if index else None)

        engines = []
        for index in range(len(names)):
            select(index)
            engines.append(_engine(model, limits, 1 / len(names)))
        self.worker = Worker(engines, select)
        self.metrics = Metrics(lambda: self.worker.sequences)

    def index_of(self, name: str | None) -> int:
        if name is not None and name not in self.names:
            message = f"model is {name!r}, but this server has {', '.join(self.names)}"
            raise ApiError(message, "model", 404, "model_not_found")
        return 0 if name is None else self.names.index(name)

    async def start(
        self, engine: int, count: int, plan: Callable[[], list[Job]], cleanup: contextlib.ExitStack
    ) -> tuple[list[Job], AsyncIterator[Event]]:
        """Queues the `count` jobs that `plan` makes, until `cleanup` closes.

        It waits for the first token, so that an early error still gets its own status.
        """
        arrival = time.perf_counter()
        cleanup.enter_context(self._places(count))
        ticket = Ticket(engine, await asyncio.wrap_future(self._planning.submit(plan)))
        cleanup.callback(self.worker.cancel, ticket)
        self.worker.submit(ticket)
        first = await _next(ticket)
        self.metrics.first_token_seconds.observe(time.perf_counter() - arrival)
        return ticket.jobs, self._events(ticket, first)

    async def _events(self, ticket: Ticket, event: Event) -> AsyncIterator[Event]:
        left = len(ticket.jobs)
        while True:
            self.metrics.count(ticket.jobs[event.choice].request, event.token)
            yield event
            left -= event.piece.finish_reason is not None
            if not left:
                return
            event = await _next(ticket)

    @contextlib.contextmanager
    def _places(self, count: int) -> Iterator[None]:
        most = self.limits.queue
        if count > most:
            raise ApiError(f"n and prompt ask for {count} answers, but the limit is {most}", "n")
        if self._queued + count > most:
            message = f"the queue is full, at its limit of {most} answers; try again shortly"
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        self._queued += count
        try:
            yield
        finally:
            self._queued -= count


async def _next(ticket: Ticket) -> Event:
    event = await ticket.events.get()
    if isinstance(event, ApiError):
        raise event
    return event


def _engine(model: Any, limits: Limits, share: float) -> Engine:
    if limits.kv_cache_bytes is None:
        return Engine(model, share=share)
    engine = Engine(model, kv_cache_bytes=max(int(limits.kv_cache_bytes * share), 1))
    try:
        engine.cancel(engine.add(Request([0], limits.tokens - 1)))
    except ValueError as error:
        raise ValueError(f"{error}; raise --kv-cache-size, or lower --max-tokens") from None
    if isinstance(engine.runner, PagedRunner):
        engine.runner.keep_prefixes()
    return engine
