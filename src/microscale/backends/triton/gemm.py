"""Turns a GEMM's operands into the kernel's plan and arguments."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ...numerics.gates import GateFormula
from ...tensor import QuantizedTensor, format_of, materialized, storage, unprepared
from ..interface import Groups, Operand
from . import autotune, runtime
from .codec import dequantize
from .heuristics import Grouping, Mainloop, Plan, Problem, Tile, choose_mainloop
from .kernels.gemm import gemm_kernel
from .layout import Rows
from .orders import Order

_TERMS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}


class RowMap(NamedTuple):
    """Row r of a GEMM reads x[sources[r]] and writes out[targets[r]]. None means row r."""

    sources: Tensor | None = None
    targets: Tensor | None = None
    max_m: int | None = None  # A hint for the tile size: the most rows that a group should have.


def _in_words(scales: Tensor) -> Tensor:
    """Views aligned byte scales four to an int32, because only words are prefetched."""
    *strides, last = scales.stride()
    sizes = (*strides, scales.shape[-1], scales.storage_offset(), scales.data_ptr())
    is_aligned = scales.dtype == torch.uint8 and last == 1 and not any(size % 4 for size in sizes)
    return scales.view(torch.int32) if is_aligned and scales.numel() else scales


class Gemm:
    """A GEMM's operands as the kernel takes them, ready to launch with any tile."""

    def __init__(
        self,
        x: Operand,
        w: QuantizedTensor,
        groups: Groups,
        bias: Tensor | None,
        row_map: RowMap,
        m: int,
        mainloop: Mainloop | None = None,
    ) -> None:
        count, (n, k) = math.prod(w.shape[:-2]), w.shape[-2:]
        target, layout = runtime.target_of(w.device), storage(w).layout
        order: Order = "public"
        if isinstance(layout, Rows) and (layout.slabs or not layout.fragments):
            w, order, self.slabs = layout.stored(w), layout.order, layout.slabs
        else:
            w, self.slabs = unprepared(w), False

        self.x_format = None if isinstance(x, Tensor) else format_of(x)
        mainloop = mainloop or choose_mainloop(target, self.x_format, format_of(w), order, k)
        if mainloop == "bf16" and isinstance(x, QuantizedTensor):
            # bfloat16 holds an MX value exactly, but other scale types need float32.
            x = dequantize(x, torch.bfloat16 if format_of(x).scale == "e8m0" else torch.float32)
            self.x_format = None
        self.x: tuple[Tensor, Tensor | None]
        if isinstance(x, Tensor):
            self.x, terms = (materialized(x).contiguous(), None), _TERMS[x.dtype]
        else:
            x = unprepared(x)
            self.x, terms = (x.codes.contiguous(), _in_words(x.scales.contiguous())), 1

        grouping: Grouping = "none"
        self.bounds, self.group_slots, self.row_map, max_m = None, 1, row_map, m
        if groups.ends is not None or groups.counts is not None:
            self.group_slots = max(triton.next_power_of_2(count), 32)
        if groups.ends is not None:
            grouping, self.bounds, max_m = "ends", groups.ends.contiguous(), row_map.max_m or m
        elif groups.counts is not None:
            grouping, self.bounds, max_m = "counts", groups.counts.contiguous(), m // count

        codes, scales = w.codes.contiguous(), _in_words(w.scales)
        if scales.stride(-1) * scales.shape[-1] >= 1 << 31:  # Offsets along K are int32.
            scales = scales.contiguous()
        codes = codes.view(torch.int32) if order in ("fragments", "pairs") else codes
        self.weights = codes, scales, w.global_scale
        self.bias = None if bias is None else bias.contiguous()
        self.strides = (0, *scales.stride())[-3:]
        self.strides += (
            (0, 0) if w.global_scale is None else w.global_scale.expand(count, n, 1).stride()[:2]
        )
        self.problem = Problem(
            target, mainloop, format_of(w), order, terms, grouping, count, m, max_m, n, k
        )

    def run(self, with_tile: Callable[[Tile], None]) -> None:
        with_tile(autotune.find_tile(self.problem, self.x[0].device, with_tile))

    def partial_sums(self, tile: Tile) -> Tensor:
        """Returns float32 [splits of K, M, N]. Rows in no group are not written."""
        shape = tile.split_k, self.problem.m, self.problem.n
        sums = self.x[0].new_empty(shape, dtype=torch.float32)
        self.launch(tile, sums, None)
        return sums

    def launch(self, tile: Tile, out: Tensor, gate: GateFormula | None) -> None:
        problem, capability = self.problem, self.problem.target.capability
        m, k, count = problem.m, problem.k, problem.groups
        plan = Plan(
            mainloop=problem.mainloop,
            tile=replace(tile, split_k=1),
            k_unit=next(unit for unit in (tile.block_k, 32, 8, 1) if k % unit == 0),
            w_format=problem.w_format,
            order=problem.order,
            slabs=self.slabs,
            x_format=self.x_format,
            terms=problem.terms,
            grouping=problem.grouping,
            group_slots=self.group_slots,
            has_bias=self.bias is not None,
            gate=gate,
            gathers=self.row_map.sources is not None,
            scatters=self.row_map.targets is not None,
            use_ptx=capability > 0 and runtime.runs_ptx,
            is_hopper=capability == 90,
        )
        if problem.grouping == "ends":  # Each non-empty group may end in a partial tile.
            m_tiles = (m + min(count, m) * (tile.block_m - 1)) // tile.block_m
        else:
            m_tiles = count * triton.cdiv(problem.max_m, tile.block_m)
        columns = problem.n // (2 if plan.is_gated else 1)
        tensors = *self.x, *self.weights, self.bias, out, self.bounds, *self.row_map[:2]
        split_steps = triton.cdiv(k, tile.block_k * tile.split_k)
        runtime.launch(
            gemm_kernel,
            (m_tiles * triton.cdiv(columns, plan.tile_columns), tile.split_k),
            # Triton's tuples cannot hold None, so `out` stands in for what the plan does not use.
            *(out if tensor is None else tensor for tensor in tensors),
            *(m, columns, k // plan.k_unit, split_steps, count, *self.strides),
            PLAN=plan,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **runtime.early_launch(out.device),
            **({"maxnreg": tile.max_registers} if capability else {}),
        )
