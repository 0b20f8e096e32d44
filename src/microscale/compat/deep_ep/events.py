"""DeepEP's ways to wait for a call: at once, through an event, or through a hook."""

from collections.abc import Callable
from typing import Any

from ...parallel.communicator import Pending


class EventOverlap:
    """A call's results are complete once this has been waited for."""

    def __init__(self, event: Any = None, extra_tensors: Any = None) -> None:
        self.event = event

    def current_stream_wait(self) -> None:
        if isinstance(self.event, Pending):
            self.event.wait()

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *error: object) -> None:
        self.current_stream_wait()


def ending(
    pending: Pending[Any], async_finish: bool, has_hook: bool
) -> tuple[EventOverlap, Callable[[], None] | None]:
    event = EventOverlap(pending)
    if not async_finish and not has_hook:
        pending.wait()
    return event, event.current_stream_wait if has_hook else None
