"""Program: a model or one of its blocks as a list of primitives, and its execution."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...backends import backend_for
from ...backends.primitives import (
    Call,
    Instruction,
    Primitives,
    Segment,
    Stateful,
    Step,
    Value,
    inputs_of,
)
from ...ops import primitives as in_pytorch


class StateKind(NamedTuple):
    """States of one kind share a page table, whose entries name a page in each of their pools."""

    is_recurrent: bool = False
    window: int | None = None


# Returns a RoPE input [rows, width], given each row's position and its sequence's whole length.
RopeInput = Callable[[Tensor, Sequence[int]], Tensor]


@dataclass(frozen=True)
class Program:
    instructions: list[Instruction]
    inputs: list[Value]  # A whole model has one for each of `ropes`, and a block has its x.
    output: Value  # A whole model's logits.
    routings: list[Value]  # The result of each layer's Route, in the order of the layers.
    device: torch.device
    kinds: list[StateKind]  # By `table` index.
    ropes: list[RopeInput]
    # Sequences share a prefix's states only if this is equal for their lengths. It is constant
    # unless RoPE's frequencies depend on the length.
    rope_regime: Callable[[int], int]


class Pool(NamedTuple):
    table: int
    shape: tuple[int, ...]  # Of one page or slot.
    dtype: torch.dtype


class _Run(NamedTuple):
    segment: Segment
    inputs: list[Value]
    outputs: list[Value]
    live: set[Value]  # The values that are still needed after it.


class Stage(NamedTuple):
    """A stretch that one CUDA graph can hold, or else one `call` that none can."""

    runs: list[_Run]
    call: Call | None
    result: Value  # That of its last operation.


class Executor:
    """Runs each stretch of operations on the device's own primitives, or else in PyTorch."""

    def __init__(self, program: Program) -> None:
        self.program, instructions = program, program.instructions
        own = backend_for(program.device).PRIMITIVES
        backends: list[Primitives] = [own, in_pytorch] if own else [in_pytorch]
        owners = [next(b for b in backends if b.supports(op)) for _, op in instructions]
        pools: dict[int, Pool] = {}
        for (_, op), owner in zip(instructions, owners, strict=True):
            if isinstance(op, Stateful):
                pools.setdefault(op.pool, Pool(op.table, *owner.pool_entry(op)))
        self.pools = [pools[index] for index in range(len(pools))]
        self.in_pytorch = [
            op for (_, op), owner in zip(instructions, owners, strict=True) if owner is not own
        ]

        # After the last stateful operation, only the rows that need logits matter. If routing is
        # recorded, that holds only after the last router too.
        stateful = [i for i, (_, op) in enumerate(instructions) if isinstance(op, Stateful)]
        routers = [i for i, (value, _) in enumerate(instructions) if value in program.routings]
        cuts = [max(found, default=-1) + 1 for found in (stateful, stateful + routers)]
        changes = [i for i in range(1, len(owners)) if owners[i] is not owners[i - 1]]
        calls = {i: op for i, (_, op) in enumerate(instructions) if isinstance(op, Call)}
        stages = sorted({0, *calls, *(i + 1 for i in calls), len(instructions)})
        edges = sorted({*stages, *cuts, *changes})
        self._cuts = [edges.index(cut) for cut in cuts]

        self._runs: list[_Run] = []
        live = {program.output, *program.routings}
        for first, end in reversed(list(itertools.pairwise(edges))):
            part = instructions[first:end]
            made = {value for value, _ in part}
            inputs = sorted({value for _, op in part for value in inputs_of(op)} - made)
            outputs = sorted(made & live)
            self._runs.insert(
                0, _Run(owners[first].compile(part, inputs, outputs), inputs, outputs, live)
            )
            live = (live - made) | set(inputs)
        at = {edge: index for index, edge in enumerate(edges)}
        self.stages = [
            Stage(self._runs[at[first] : at[end]], calls.get(first), instructions[end - 1][0])
            for first, end in itertools.pairwise(stages)
        ]

    @staticmethod
    def advance(
        runs: Sequence[_Run], step: Step, values: dict[Value, Tensor]
    ) -> dict[Value, Tensor]:
        """Returns the values that are still needed after these runs, and leaves `values` alone."""
        for run in runs:
            results = run.segment(step, [values[value] for value in run.inputs])
            values = {value: rows for value, rows in values.items() if value in run.live}
            values.update(zip(run.outputs, results, strict=True))
        return values

    def __call__(
        self,
        step: Step,
        inputs: Sequence[Tensor],
        logit_rows: Tensor | None = None,
        records_routing: bool = False,
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the output at `logit_rows` (or all rows), and each router's ids [rows, k]."""
        program, cut = self.program, self._cuts[records_routing]
        values = self.advance(
            self._runs[:cut], step, dict(zip(program.inputs, inputs, strict=True))
        )
        routings: list[Tensor] = []
        if cut < len(self._runs):
            if records_routing:
                routings = [values[v][:, : v.width // 2].long() for v in program.routings]
            if logit_rows is not None:
                values = {value: rows[logit_rows] for value, rows in values.items()}
                step = step._replace(token_ids=step.token_ids[logit_rows])
        return self.advance(self._runs[cut:], step, values)[program.output], routings
