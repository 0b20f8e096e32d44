"""Prepared weights for the native kernels. csrc/core/kernels.h describes the bytes."""

import math
import mmap
from dataclasses import dataclass

import torch
from torch import Tensor

from ...formats import FORMATS, Format
from ...tensor import QuantizedTensor
from ..reference.scales import as_e8m0, scale_values
from . import native

_PANEL_ROWS = 16
_HUGE_PAGE = 2 << 20

# Float32 scales that are all powers of two are kept as E8M0 bytes where a format for that exists.
# Weights stream from memory, so fp4_g32 then takes 17 bytes a block in place of 20.
_WITH_BYTE_SCALES = {"fp4_g32": FORMATS["mxfp4"]}


@dataclass(frozen=True)
class Panels:
    ordinary: bool  # whether the fast kernels apply: see csrc/core/panels.cpp
    byte_scales: bool

    @property
    def name(self) -> str:
        return "panels" + ("" if self.ordinary else "_odd") + ("_e8m0" if self.byte_scales else "")

    def stored_format(self, tensor: QuantizedTensor) -> Format:
        return _WITH_BYTE_SCALES[tensor.format] if self.byte_scales else tensor._format

    def argument(self, tensor: QuantizedTensor) -> native.TensorArgument:
        return native.argument(tensor, self.stored_format(tensor).name)

    def unpack(self, tensor: QuantizedTensor, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        format, columns = self.stored_format(tensor), tensor.shape[-1]
        count = math.prod(tensor.shape[:-1]) if rows is None else len(rows)
        codes = tensor._codes.new_empty(format.codes_shape((count, columns)))
        scales = tensor._scales.new_empty(count, format.blocks(columns))
        out = native.argument(QuantizedTensor._of(format, (count, columns), codes, scales, None))
        threads = torch.get_num_threads()
        native.core.unpack_panels(self.argument(tensor), native.buffer(rows), out, threads)
        return codes, scale_values(scales, format) if self.byte_scales else scales


LAYOUTS = [Panels(ordinary, small) for ordinary in (True, False) for small in (True, False)]


def prepare(q: QuantizedTensor) -> QuantizedTensor:
    if isinstance(q._layout, Panels):
        return q
    source = _with_byte_scales(q._public())
    format, (*stack, rows, columns) = source._format, q.shape
    panels = (rows + _PANEL_ROWS - 1) // _PANEL_ROWS
    codes = _allocate((*stack, panels, _PANEL_ROWS * source._codes.shape[-1]))
    scales = source._scales.new_empty(*stack, panels, _PANEL_ROWS * format.blocks(columns))

    target = QuantizedTensor._of(format, q.shape, codes, scales, q.global_scale)
    threads = torch.get_num_threads()
    ordinary = native.core.pack_panels(native.argument(source), native.argument(target), threads)
    layout = Panels(ordinary, byte_scales=format != q._format)
    prepared = QuantizedTensor._of(q._format, q.shape, codes, scales, q.global_scale, layout)
    prepared._lost_gradient = q._lost_gradient
    return prepared


def _allocate(shape: tuple[int, ...]) -> Tensor:
    """Fresh memory from a huge page's boundary on, for the core to put huge pages under.

    Weights stream a tenth faster from those, and memory that the allocator reuses has small ones.
    """
    size = math.prod(shape)
    if size < _HUGE_PAGE:
        return torch.empty(shape, dtype=torch.uint8, device="cpu")
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    offset = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    return torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=offset).view(shape)


def _with_byte_scales(q: QuantizedTensor) -> QuantizedTensor:
    format = _WITH_BYTE_SCALES.get(q.format)
    if format is None or (exponents := as_e8m0(q.scales)) is None:
        return q
    return QuantizedTensor._of(format, q.shape, q.codes, exponents, None)
