"""Replays a step of decoding as a CUDA graph, which spares the launch of each small kernel."""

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
    """Gives a function that does what `run` does, always into the same tensors."""
    with torch.cuda.device(device):
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            run()  # compiles and tunes, which must not happen during the capture
        torch.cuda.current_stream().wait_stream(side)
        try:
            torch.clear_autocast_cache()  # the graph must not point into it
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


class Replayed:
    """Calls `step` on tensors with one row for each sequence, and may run a step twice.

    A graph has fixed shapes, so the rows are made up to a power of two by repeating the last.
    Those write the same keys and values again, and their results are dropped.
    """

    def __init__(self, step: Step) -> None:
        self._step = weakref.WeakMethod(step)  # or its owner's cache would wait for the collector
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
