"""Replays a decode step as CUDA graphs, which avoids launching each small kernel."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends import backend_for
from ...backends.primitives import Attention, Call, Step
from ...tensor import QuantizedTensor, storage
from .capture import CaptureError, GraphPool
from .program import Executor

# The device's own attention reads no column past a sequence's length. So its tables are padded to
# this many pages, or 131,072 positions, and one graph serves every length up to there.
_TABLE_COLUMNS = 8192
# Each call between two graphs keeps its inputs and its result, so such programs stop at this size.
_ROWS_WITH_CALLS = 32


class _Gap(NamedTuple):
    """Where a Call finds its inputs, and leaves its result."""

    inputs: list[Tensor]
    result: Tensor


class _Captured(NamedTuple):
    inputs: list[Tensor]  # Token ids, positions, tables and RoPE's inputs.
    stages: list[Callable[[], None] | _Gap]
    results: list[Tensor]  # The logits, and then each Route's.
    sequences: Tensor  # Only the graphs read this, and they do not keep it alive.


class Graphs:
    """Runs decode steps as CUDA graphs, whose rows are padded to a power of two.

    Padding is all zeros: token 0 at position 0, in page 0, which is scratch. The warm-up and the
    capture see only padding, so they advance no sequence's recurrent state.

    It holds no weights, and serves any executor that has the same `addresses`.
    """

    def __init__(self) -> None:
        self._captured: dict[tuple[int, ...], _Captured] = {}
        self._pool: GraphPool | None = None
        self._moves, self._has_failed = 0, False

    def follow(self, moves: int) -> None:
        """Drops the graphs if `moves`, which counts changes of the pools' addresses, is new."""
        if moves != self._moves:
            self._captured, self._moves = {}, moves

    def __call__(
        self, executor: Executor, step: Step, ropes: list[Tensor], records: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns logits and any expert ids, as floats. The next call overwrites them."""
        rows = len(step.positions)
        has_calls = any(stage.call for stage in executor.stages)
        if self._has_failed or (has_calls and rows > _ROWS_WITH_CALLS):
            return executor(step, ropes, None, records)
        key = (bucket(rows), *_table_widths(executor, step))
        if key not in self._captured:
            try:
                self._captured[key] = self._capture(executor, step, ropes, *key)
            except CaptureError as error:
                self._captured, self._has_failed = {}, True
                warnings.warn(f"decoding without a CUDA graph, which failed: {error}", stacklevel=1)
                return executor(step, ropes, None, records)

        captured = self._captured[key]
        given = [step.token_ids, step.positions, *step.tables, *ropes]
        for target, part in zip(captured.inputs, given, strict=True):
            # A table's other columns are stale, but lie past every position.
            used = target if part.ndim == 1 else target[:, : part.shape[1]]
            used[:rows] = part
            if rows < len(used):
                used[rows:].zero_()
        for stage, own in zip(executor.stages, captured.stages, strict=True):
            if isinstance(own, _Gap):
                assert stage.call is not None
                own.result[:rows] = stage.call.function(*(x[:rows] for x in own.inputs))
            else:
                own()
        logits, *routings = captured.results
        ids = [routing[:rows, : routing.shape[1] // 2] for routing in routings if records]
        return logits[:rows], ids

    def _capture(
        self, executor: Executor, step: Step, ropes: list[Tensor], size: int, *widths: int
    ) -> _Captured:
        program, zeros = executor.program, step.positions.new_zeros
        if self._pool is None or not self._captured:
            self._pool = GraphPool(program.device)
        ids, positions, tables = zeros(size), zeros(size), [zeros(size, width) for width in widths]
        inputs = [rope.new_zeros(size, rope.shape[1]) for rope in ropes]
        sequences = torch.arange(size, device=ids.device)
        padded = Step(ids, positions, sequences, tables, step.pools, None)
        values = dict(zip(program.inputs, inputs, strict=True))
        stages: list[Callable[[], None] | _Gap] = []
        for stage in executor.stages:
            if stage.call:  # It never sees padding, since other ranks may count its calls.
                result = zeros(size, stage.result.width, dtype=torch.float32)
                stages.append(_Gap([values[value] for value in stage.call.inputs], result))
                values[stage.result] = result
            else:
                run = functools.partial(executor.advance, stage.runs, padded, values)
                replay, values = self._pool.capture(run)
                stages.append(replay)
        results = [values[value] for value in (program.output, *program.routings)]
        return _Captured([ids, positions, *tables, *inputs], stages, results, sequences)


def _table_widths(executor: Executor, step: Step) -> list[int]:
    """PyTorch's attention reads every column, so its tables are padded only to a power of two."""
    narrow = {op.table for op in executor.in_pytorch if isinstance(op, Attention)}
    return [
        bucket(max(table.shape[1], 1 if kind.is_recurrent or index in narrow else _TABLE_COLUMNS))
        for index, (kind, table) in enumerate(zip(executor.program.kinds, step.tables, strict=True))
    ]


def bucket(count: int) -> int:
    return 1 << (count - 1).bit_length()


def device_settings(device: torch.device) -> tuple[Any, ...]:
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return device, backend_for(device).describe(device), autocast


def addresses(executor: Executor) -> list[Any]:
    """Describes all that a graph of this program holds but the pools.

    A graph reads weights when it replays, so only their addresses and layouts matter.
    """
    program = executor.program

    def describe(field: Any) -> Any:
        if isinstance(field, Tensor):
            return field.data_ptr(), field.shape, field.stride(), field.dtype
        return tuple(map(describe, storage(field))) if isinstance(field, QuantizedTensor) else field

    return [
        device_settings(program.device),
        (program.inputs, program.output, program.routings, program.kinds, executor.pools),
        *(
            (made, type(op), op.inputs if isinstance(op, Call) else tuple(map(describe, op)))
            for made, op in program.instructions
        ),
    ]
