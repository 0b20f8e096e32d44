"""What a backend provides. The ops check shapes, dtypes and devices before they call one."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..formats import Format
from ..numerics.gates import Gate
from ..tensor import QuantizedTensor

Operand = Tensor | QuantizedTensor


class Groups(NamedTuple):
    """Which rows of `x`, taken as [rows, K], meet each matrix. With neither, all meet the one."""

    ends: Tensor | None = None  # int64 [G]: where each group's rows end
    counts: Tensor | None = None  # int64 [G]: how many of each group's equal share are live

    def row_ranges(self, rows: int) -> list[tuple[int, int]]:
        if self.ends is not None:
            ends = self.ends.clamp(0, rows).tolist()
            return list(zip([0, *ends], ends, strict=False))
        if self.counts is not None:
            share = rows // max(len(self.counts), 1)
            counts = self.counts.clamp(0, share).tolist()
            return [(g * share, g * share + count) for g, count in enumerate(counts)]
        return [(0, rows)]


class Experts(NamedTuple):
    gate_up: QuantizedTensor
    down: QuantizedTensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    gate: Gate

    def biases(self, expert: int) -> tuple[Tensor | None, Tensor | None]:
        return (
            None if self.gate_up_bias is None else self.gate_up_bias[expert],
            None if self.down_bias is None else self.down_bias[expert],
        )


class Backend(Protocol):
    """Products write into a contiguous `out` that shares no memory with their inputs.

    Only a float `x` may be a lazy view (see `is_lazy`); the ops materialize the other operands.
    One with kernels of its own also has `runs_on(device)`, and lists its `LAYOUTS`.
    """

    def describe(self, device: torch.device) -> str: ...

    def supports(self, format: Format) -> bool:
        """Whether the kernels serve this format. `backend_for` sends any other to the reference."""

    def quantize(self, x: Tensor, format: Format, rule: str) -> QuantizedTensor: ...

    def dequantize(self, q: QuantizedTensor, dtype: torch.dtype) -> Tensor: ...

    def prepare(self, q: QuantizedTensor, over: QuantizedTensor | None = None) -> QuantizedTensor:
        """`q` itself if it is prepared already, or else a tensor that shares no memory with it.

        `over` is a prepared tensor of the same format and shape, whose memory this reuses.
        """

    def matmul(
        self,
        x: Operand,
        w: QuantizedTensor,
        groups: Groups,
        bias: Tensor | None,
        activation_format: Format | None,
        out: Tensor,
    ) -> None:
        """Leaves rows that belong to no group untouched."""

    def moe(
        self,
        x: Operand,
        experts: Experts,
        expert_ids: Tensor,
        expert_weights: Tensor,
        activation_format: Format | None,
        out: Tensor,
    ) -> None: ...

    # The routing steps of an expert-parallel dispatch follow.

    def find_route(self, ids: Tensor, firsts: Tensor) -> tuple[Tensor, list[int]]:
        """The tokens that each rank needs, rank by rank, and how many they are for each.

        Rank r has the experts from firsts[r] up to firsts[r + 1]. An id out of range is an error.
        """

    def gather_rows(
        self, source: Tensor, span: slice, picks: Tensor, out: Tensor, first: int
    ) -> None:
        """Of bytes: out[i, first:] starts with source[picks[i], span]. `out` is contiguous."""

    def sort_choices(self, rows: Tensor, span: slice, experts: range) -> tuple[Tensor, ...]:
        """Orders the int32 ids in rows[:, span] that name one of `experts`: by id, then by row.

        Gives each such choice's row; every choice's place in that order, or -1; and each expert's
        count and end.
        """
