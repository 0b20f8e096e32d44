"""Replays a decode step as a CUDA graph, which avoids launching each small kernel."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...backends.primitives import Step
from .program import Executor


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


class Graphs:
    """Runs decode steps as CUDA graphs, whose rows and table columns are padded to powers of two.

    Padding is all zeros: token 0 at position 0, in page 0, which is scratch. The warm-up and the
    capture see only padding, so they advance no sequence's recurrent state.
    """

    def __init__(self) -> None:
        self._graphs: dict[object, tuple[list[Tensor], Callable[[], Sequence[Tensor]]]] = {}
        self._moves = 0

    def __call__(
        self, executor: Executor, step: Step, ropes: list[Tensor], records: bool, moves: int
    ) -> tuple[Tensor, list[Tensor]]:
        """`moves` changes whenever a pool does, which leaves the graphs with stale addresses."""
        if moves != self._moves:
            self._graphs, self._moves = {}, moves
        rows, given = len(step.positions), [step.token_ids, step.positions, *step.tables, *ropes]
        size, widths = bucket(rows), [bucket(table.shape[1]) for table in step.tables]
        key = (size, records, *widths)
        if key not in self._graphs:
            ids, positions = step.positions.new_zeros(size), step.positions.new_zeros(size)
            tables = [step.positions.new_zeros(size, width) for width in widths]
            inputs = [rope.new_zeros(size, rope.shape[1]) for rope in ropes]
            sequences = torch.arange(size, device=ids.device)
            padded = Step(ids, positions, sequences, tables, step.pools, None)

            def run() -> list[Tensor]:
                logits, routing = executor(padded, inputs, None, records)
                return [logits, *routing]

            self._graphs[key] = [ids, positions, *tables, *inputs], capture(run, ids.device)
        fixed, replay = self._graphs[key]
        for target, part in zip(fixed, given, strict=True):
            target.zero_()[tuple(map(slice, part.shape))] = part
        logits, *routing = (result[:rows] for result in replay())
        return logits, routing  # The next replay overwrites these.


def bucket(count: int) -> int:
    return 1 << (count - 1).bit_length()
