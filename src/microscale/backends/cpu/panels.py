"""Prepared weights for the native kernels. csrc/core/kernels.h describes the bytes."""

import math
import mmap
from dataclasses import dataclass

import torch
from torch import Tensor

from ...numerics.scales import scale_values
from ...tensor import (
    QuantizedTensor,
    copy_over,
    format_of,
    from_storage,
    prepared_in,
    storage,
    unprepared,
)
from ..byte_scales import stored_format, with_byte_scales
from . import native

_PANEL_ROWS = 16
_HUGE_PAGE = 2 << 20


@dataclass(frozen=True)
class Panels:
    ordinary: bool  # True if the weights have no extreme values, so the fast kernels apply.
    byte_scales: bool  # If true, float32 scales that are powers of two are stored as E8M0 bytes.

    @property
    def name(self) -> str:
        return "cpu-panels" + "-odd" * (not self.ordinary) + "-e8m0" * self.byte_scales

    def argument(self, tensor: QuantizedTensor) -> native.TensorArgument:
        return native.argument(tensor, stored_format(tensor, self.byte_scales).name, self.ordinary)

    def unpack(self, tensor: QuantizedTensor, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        format, columns = stored_format(tensor, self.byte_scales), tensor.shape[-1]
        count = math.prod(tensor.shape[:-1]) if rows is None else len(rows)
        codes = storage(tensor).codes.new_empty(format.codes_shape((count, columns)))
        scales = storage(tensor).scales.new_empty(count, format.blocks(columns))
        out = native.argument(from_storage(format, (count, columns), codes, scales, None))
        threads = torch.get_num_threads()
        native.core.unpack_panels(self.argument(tensor), native.buffer(rows), out, threads)
        return codes, scale_values(scales, format) if self.byte_scales else scales


LAYOUTS = [Panels(ordinary, small) for ordinary in (True, False) for small in (True, False)]


def prepare(q: QuantizedTensor, over: QuantizedTensor | None = None) -> QuantizedTensor:
    if isinstance(storage(q).layout, Panels):
        return q if over is None else copy_over(q, over)
    source = with_byte_scales(unprepared(q))
    format, (*stack, rows, columns) = format_of(source), q.shape
    panels = (rows + _PANEL_ROWS - 1) // _PANEL_ROWS
    byte_scales = format != format_of(q)
    if over is not None and storage(over).layout in (
        Panels(True, byte_scales),
        Panels(False, byte_scales),
    ):
        codes, scales = storage(over).codes, storage(over).scales
    else:
        codes = _allocate((*stack, panels, _PANEL_ROWS * storage(source).codes.shape[-1]))
        scales = storage(source).scales.new_empty(
            *stack, panels, _PANEL_ROWS * format.blocks(columns)
        )

    target = from_storage(format, q.shape, codes, scales, storage(q).global_scale)
    threads = torch.get_num_threads()
    ordinary = native.core.pack_panels(native.argument(source), native.argument(target), threads)
    return prepared_in(q, codes, scales, Panels(ordinary, byte_scales))


def _allocate(shape: tuple[int, ...]) -> Tensor:
    """Maps new memory that is aligned to a huge page, so that the core can request huge pages.

    Weights are read 10% faster from huge pages, and memory that malloc reuses has small pages.
    """
    size = math.prod(shape)
    if size < _HUGE_PAGE:
        return torch.empty(shape, dtype=torch.uint8, device="cpu")
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    offset = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    return torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=offset).view(shape)
