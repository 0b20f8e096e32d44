"""What one rank's Buffer keeps between calls, and the handles that link dispatch to combine."""

from collections.abc import Callable
from typing import Any, TypeVar

from ...parallel.communicator import Communicator, Pending
from ...parallel.dispatcher import TokenDispatcher
from ...parallel.handshake import Call
from .utils import EventOverlap

Hook = Callable[[], None] | None
State = TypeVar("State")


class Handle(tuple[Any, ...]):
    """The tuple that callers index, and beside it the state that combine needs."""

    state: Any


def make_handle(state: Any, *fields: Any) -> Handle:
    handle = Handle(fields)
    handle.state = state
    return handle


def state_of(handle: Any, kind: type[State], source: str) -> State:
    if not isinstance(handle, Handle) or not isinstance(handle.state, kind):
        raise TypeError(f"handle must be the tuple that {source} returned, and not a copy of it")
    return handle.state


class Endpoint:
    """One rank's communicator, its dispatchers, and its asynchronous call in flight."""

    def __init__(self, group: Any, timeout: float) -> None:
        self.comm, self._group = Communicator(group, timeout), group
        self.dispatchers: dict[tuple[Any, ...], TokenDispatcher] = {}
        self._in_flight: Pending[Any] | None = None

    def dispatcher(self, experts: int, capacity: int | None = None, *kind: Any) -> TokenDispatcher:
        """Returns the dispatcher for one `kind` of message, since a capacity fixes its settings."""
        key = (experts, capacity, *kind)
        if key not in self.dispatchers:
            comm = Communicator(self._group, self.comm.timeout)
            self.dispatchers[key] = TokenDispatcher(comm, experts, None, capacity)
        return self.dispatchers[key]

    def begin(self, name: str, x: Any, previous_event: Any = None) -> Call:
        """Starts a call. DeepEP queues its calls on one stream, so earlier ones finish first."""
        earlier, self._in_flight = self._in_flight, None
        if earlier is not None:
            earlier.wait()
        if isinstance(previous_event, EventOverlap):
            previous_event.current_stream_wait()
        self.comm.follow(*x if isinstance(x, tuple) else [x])
        return Call(name)

    def end(
        self, pending: Pending[Any], async_finish: bool, has_hook: bool = False
    ) -> tuple[EventOverlap, Hook]:
        """Finishes a call now, unless the caller is to wait through its event or its hook."""
        event = EventOverlap(pending)
        if has_hook:
            return event, event.current_stream_wait
        if async_finish:
            self._in_flight = pending
        else:
            pending.wait()
        return event, None

    def raise_if_failed(self, call: Call) -> None:
        """Raises the call's error, if it has one, on every rank that is in the handshake."""
        if call.error is None:
            return
        if any(dispatcher.agreed for dispatcher in self.dispatchers.values()):
            raise call.error  # on a GPU, the other ranks skip the handshake after the first call
        with self.comm.exclusive(call):
            self.comm.handshake(call)
