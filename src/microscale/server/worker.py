"""The loop that steps the engines, between whose steps the HTTP thread's requests come and go."""

import asyncio
import contextlib
import logging
import queue
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..models.engine.requests import NoTokenError, Token
from ..models.engine.scheduler import Engine
from ..models.text.answers import Piece
from ..models.text.calls import ToolCall, calls_in, from_json
from .errors import ApiError
from .jobs import Job

# The engine reruns each request alone after a shared pass fails, so it fails only once in a row.
_MOST_FAILURES = 3
_log = logging.getLogger("microscale.server")


class Event(NamedTuple):
    choice: int
    token: Token
    piece: Piece
    calls: list[ToolCall]  # Those that this token completes.


@dataclass(eq=False)
class Ticket:
    """One HTTP request's jobs, and the queue through which their tokens come back."""

    engine: int
    jobs: list[Job]
    events: asyncio.Queue[Event | ApiError] = field(default_factory=asyncio.Queue)
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    handles: set[int] = field(default_factory=set)  # Only the worker's thread uses these.
    texts: dict[int, str] = field(default_factory=dict)  # Forced calls, so far.


class Worker:
    """Steps the engines in turn. `select(index)` activates that engine's LoRA adapter."""

    def __init__(self, engines: list[Engine], select: Callable[[int], None]) -> None:
        self._engines, self._select = engines, select
        self._inbox: queue.SimpleQueue[tuple[Callable[[Ticket], None], Ticket] | None] = (
            queue.SimpleQueue()
        )
        self._live: dict[tuple[int, int], tuple[Ticket, int]] = {}  # By engine and handle.
        self._outbox: list[tuple[Ticket, Event | ApiError]] = []
        self._failures = [0] * len(engines)

    @property
    def sequences(self) -> int:
        return len(self._live)

    def submit(self, ticket: Ticket) -> None:
        self._inbox.put((self._add, ticket))

    def cancel(self, ticket: Ticket) -> None:
        self._inbox.put((self._drop, ticket))

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        while True:
            is_idle = not self._live
            while is_idle or not self._inbox.empty():
                if (order := self._inbox.get()) is None:
                    return
                order[0](order[1])
                self._send()
                is_idle = not self._live
            for index, engine in enumerate(self._engines):
                if engine.is_busy:
                    self._step(index)
                    self._send()

    def _add(self, ticket: Ticket) -> None:
        try:
            for choice, job in enumerate(ticket.jobs):
                handle = self._engines[ticket.engine].add(job.request)
                ticket.handles.add(handle)
                self._live[ticket.engine, handle] = ticket, choice
        except ValueError as error:
            self._fail(ticket, ApiError(str(error)))

    def _drop(self, ticket: Ticket) -> None:
        for handle in list(ticket.handles):
            self._end(ticket, handle)

    def _end(self, ticket: Ticket, handle: int) -> None:
        ticket.handles.remove(handle)
        del self._live[ticket.engine, handle]
        self._engines[ticket.engine].cancel(handle)

    def _fail(self, ticket: Ticket, error: Exception) -> None:
        if not isinstance(error, ApiError):
            _log.error("a request failed: %r", error)
            error = ApiError(f"generation failed: {error}", status=500)
        self._drop(ticket)
        self._outbox.append((ticket, error))

    def _step(self, index: int) -> None:
        try:
            self._select(index)
            tokens = self._engines[index].step()
        except Exception as error:
            self._failures[index] += 1
            if self._failures[index] >= _MOST_FAILURES:
                for ticket in {own for own, _ in self._live.values() if own.engine == index}:
                    self._fail(ticket, error)
            return
        self._failures[index] = 0
        for token in tokens:
            if (owner := self._live.get((index, token.handle))) is not None:
                try:
                    self._read(*owner, token)
                except NoTokenError as error:
                    self._fail(owner[0], ApiError(str(error), "response_format"))
                except Exception as error:
                    self._fail(owner[0], error)

    def _read(self, ticket: Ticket, choice: int, token: Token) -> None:
        if token.error is not None:
            raise token.error
        job = ticket.jobs[choice]
        known, piece = len(job.answer.calls), job.answer.put(token)
        calls = job.answer.calls[known:]
        if calls and job.ends_at_call:
            calls, piece.finish_reason = calls[:1], "stop"
        if job.forced:
            text, piece.text = ticket.texts.get(choice, "") + piece.text, ""
            ticket.texts[choice] = text
            if piece.finish_reason and not (calls := calls_in(from_json(text), job.forced)):
                piece.text = text
        if piece.finish_reason:
            self._end(ticket, token.handle)
        self._outbox.append((ticket, Event(choice, token, piece, calls)))

    def _send(self) -> None:
        """Wakes the HTTP thread once for a whole step."""
        if self._outbox:
            outbox, self._outbox = self._outbox, []
            with contextlib.suppress(RuntimeError):  # The loop has closed, and `stop` follows.
                outbox[0][0].loop.call_soon_threadsafe(_deliver, outbox)


def _deliver(outbox: list[tuple[Ticket, Event | ApiError]]) -> None:
    for ticket, event in outbox:
        ticket.events.put_nowait(event)
