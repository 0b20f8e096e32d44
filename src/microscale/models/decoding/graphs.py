"""Replays a decode step as a CUDA graph, which avoids launching each small kernel."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Step = Callable[..., Sequence[Tensor]]


def capture(
    run: Callable[[], Sequence[Tensor]], device: torch.device
) -> Callable[[], Sequence[Tensor]]:
    """Captures `run`, and returns a function that replays it into the same output tensors."""
    with torch.cuda.device(device):
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            run()  # This warm-up compiles and autotunes, which a capture does not allow.
        torch.cuda.current_stream().wait_stream(side)
        try:
            torch.clear_autocast_cache()  # The graph must not point at cached weight casts.
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                results = run()
        except RuntimeError as error:
            warnings.warn(f"decoding without a CUDA graph, which failed: {error}", stacklevel=1)
            return run

    def replay() -> Sequence[Tensor]:
        with torch.cuda.device(device):
            graph.replay()
        return results

    return replay


class GraphedStep:
    """Runs `step` as a CUDA graph, on tensors with one row per sequence.

    Capture warms up by running `step` an extra time, so `step` must be safe to repeat.
    A graph has fixed shapes, so the batch is padded to a power of two by repeating its last row.
    The padding rows rewrite the same KV cache entries, and their results are dropped.
    """

    def __init__(self, step: Step) -> None:
        # A reference cycle would keep the KV cache alive until the garbage collector runs.
        self._step = weakref.WeakMethod(step)
        self._graphs: dict[int, tuple[list[Tensor], Callable[[], Sequence[Tensor]]]] = {}

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        rows = len(inputs[0])
        size = 1 << (rows - 1).bit_length()
        padded = [
            torch.cat([part, part[-1:].expand(size - rows, *part.shape[1:])]) for part in inputs
        ]
        if size not in self._graphs:
            step: Any = self._step
            self._graphs[size] = padded, capture(lambda: step()(*padded), inputs[0].device)
        fixed, replay = self._graphs[size]
        for target, part in zip(fixed, padded, strict=True):
            target.copy_(part)
        return [result[:rows].clone() for result in replay()]
