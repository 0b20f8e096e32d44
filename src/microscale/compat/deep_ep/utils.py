"""DeepEP's events."""

from typing import Any

__all__ = ["EventHandle", "EventOverlap"]


class EventHandle:
    """Marks the work queued so far. Every call already follows that work, so nothing waits."""

    def wait(self) -> None:
        pass

    current_stream_wait = wait


class EventOverlap:
    """Waiting on this finishes the dispatch or combine that returned it."""

    def __init__(self, event: Any = None, extra_tensors: Any = None) -> None:
        self.event = event

    def current_stream_wait(self, release_handle: bool = False) -> None:
        if hasattr(self.event, "wait"):
            self.event.wait()
        if release_handle:
            self.event = None

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *error: object) -> None:
        self.current_stream_wait()
