"""Captures CUDA graphs that share one memory pool, and so must replay one at a time."""

import gc
import threading
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")
_lock = threading.Lock()  # PyTorch allows one capture at a time in a process.


class CaptureError(Exception):
    """The work runs, but cannot be captured."""


class GraphPool:
    """It must not be used again once all of its graphs are gone."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        with _lock, torch.cuda.device(device):
            # A capture can neither use nor free cached memory, which includes dropped graphs'.
            torch.cuda.empty_cache()
            # The allocator reuses a block only on the stream that it was allocated for.
            self._stream, self._handle = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def capture(self, run: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Returns a function that replays `run`, and the result that each replay overwrites.

        `run` takes effect twice, and the replay holds no reference to it or to what it reads.
        """
        device, graph = self._device, torch.cuda.CUDAGraph()
        with _lock, torch.cuda.device(device):
            main = torch.cuda.current_stream()
            self._stream.wait_stream(main)
            try:
                # Unlike torch.cuda.graph, this restores the stream if ending the capture raises.
                with torch.cuda.stream(self._stream):
                    run()  # This warm-up compiles and autotunes, which a capture does not allow.
                    result = self._record(graph, run)
            finally:
                main.wait_stream(self._stream)

        def replay() -> None:
            with torch.cuda.device(device):
                graph.replay()

        replay()  # A capture computes nothing, and the next warm-up may read this result.
        return replay, result

    def _record(self, graph: torch.cuda.CUDAGraph, run: Callable[[], T]) -> T:
        self._stream.synchronize()
        torch.clear_autocast_cache()  # The graph must not point at cached weight casts.
        collects = gc.isenabled()
        gc.disable()  # Freeing a dead model's graphs would spoil this capture.
        try:
            graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                return run()
            finally:
                graph.capture_end()
        except RuntimeError as error:
            raise CaptureError(error) from error
        finally:
            if collects:
                gc.enable()
