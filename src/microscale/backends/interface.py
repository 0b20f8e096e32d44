"""The interface of a backend. The ops check shapes, dtypes and devices before they call one."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..formats import Format
from ..numerics.gates import Gate
from ..tensor import QuantizedTensor
from .primitives import Primitives

Operand = Tensor | QuantizedTensor


class Groups(NamedTuple):
    """Says which rows of `x` [rows, K] each matrix multiplies. By default all form one group."""

    ends: Tensor | None = None  # int64 [G] in a grouped GEMM: each group's end row
    counts: Tensor | None = None  # int64 [G] in a masked GEMM: each group's valid rows

    def row_ranges(self, rows: int) -> list[tuple[int, int]]:
        if self.ends is not None:
            ends = self.ends.clamp(0, rows).tolist()
            return list(zip([0, *ends], ends, strict=False))
        if self.counts is not None:
            capacity = rows // max(len(self.counts), 1)
            counts = self.counts.clamp(0, capacity).tolist()
            return [(g * capacity, g * capacity + count) for g, count in enumerate(counts)]
        return [(0, rows)]


class Experts(NamedTuple):
    """An MoE layer's weights: gate_up [E, 2F, H] with the gate rows first, and down [E, H, F].

    If the experts are not gated, gate_up is [E, F, H].
    """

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
    """The operations that every backend module provides.

    `matmul` and `moe` write into a contiguous `out` that shares no memory with their inputs.

    Only a float `x` may be a lazy view (see `is_lazy`); the ops materialize the other operands.
    A backend with its own kernels also has `runs_on(device)`, and lists its `LAYOUTS`.
    """

    PRIMITIVES: Primitives | None  # With None, the engine's operations run in PyTorch.
    FITS_CUDA_GRAPHS: bool  # True if `matmul` and `moe` never read values back to the host.

    def describe(self, device: torch.device) -> str: ...

    def supports(self, format: Format) -> bool:
        """Whether there are kernels for `format`. Other formats run on the reference backend."""

    def quantize(self, x: Tensor, format: Format, rule: str) -> QuantizedTensor: ...

    def dequantize(self, q: QuantizedTensor, dtype: torch.dtype) -> Tensor: ...

    def prepare(self, q: QuantizedTensor, over: QuantizedTensor | None = None) -> QuantizedTensor:
        """Returns `q` if it is already prepared, and otherwise a copy in this backend's layout.

        `over` is a prepared tensor of the same format and shape, whose memory the copy reuses.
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
        """Runs a plain, grouped or masked GEMM. Rows of `out` in no group are left untouched."""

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

    def find_route(self, ids: Tensor, first_experts: Tensor) -> tuple[Tensor, list[int]]:
        """Returns the indices of the tokens to send, ordered by rank, and the count for each rank.

        Rank r has the experts from first_experts[r] up to first_experts[r + 1]. An id out of range
        is an error.
        """

    def gather_rows(
        self, source: Tensor, span: slice, source_rows: Tensor, out: Tensor, first: int
    ) -> None:
        """Copies the bytes source[source_rows[i], span] to out[i, first:]. `out` is contiguous."""

    def sort_choices(self, rows: Tensor, span: slice, experts: range) -> tuple[Tensor, ...]:
        """Sorts the int32 ids in rows[:, span] that are in `experts`, by id and then by row.

        Returns the row of each sorted id; the sorted position of every id, or -1 if it is not in
        `experts`; and each expert's count and end offset.
        """
