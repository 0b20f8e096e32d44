"""Prepared weights for the native kernels. csrc/core/kernels.h describes the bytes."""

import itertools
import math
import mmap
from dataclasses import dataclass

import torch
from torch import Tensor

from ...formats import FORMATS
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
from . import native, shortcut

_PANEL_ROWS = 16
_HUGE_PAGE = 2 << 20


@dataclass(frozen=True)
class Panels:
    ordinary: bool  # True if the weights have no extreme values, so the fast kernels apply.
    byte_scales: bool  # If true, float32 scales that are powers of two are stored as E8M0 bytes.
    # Pickles and exported programs may lack these two, so the defaults describe those.
    moderate: bool = False  # True if the bfloat16 GEMM applies too.
    recoded: bool = False  # If false, E2M3 codes have their bits where E3M2 codes do.

    try_linear = shortcut.linear

    @property
    def name(self) -> str:
        marks = {"-odd": not self.ordinary, "-e8m0": self.byte_scales}
        marks |= {"-moderate": self.moderate, "-recoded": self.recoded}
        return "cpu-panels" + "".join(mark for mark, applies in marks.items() if applies)

    def is_outdated(self, tensor: QuantizedTensor) -> bool:
        return not self.recoded and format_of(tensor).name == "mxfp6_e2m3"

    def argument(self, tensor: QuantizedTensor) -> native.TensorArgument:
        name = stored_format(tensor, self.byte_scales).name
        return native.argument(tensor, name, self.ordinary + self.moderate)

    def unpack(self, tensor: QuantizedTensor, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        if not is_prepared(tensor):
            return _unpack_older_e2m3(tensor, rows)
        format, columns = stored_format(tensor, self.byte_scales), tensor.shape[-1]
        count = math.prod(tensor.shape[:-1]) if rows is None else len(rows)
        codes = storage(tensor).codes.new_empty(format.codes_shape((count, columns)))
        scales = storage(tensor).scales.new_empty(count, format.blocks(columns))
        out = native.argument(from_storage(format, (count, columns), codes, scales, None))
        threads = torch.get_num_threads()
        native.core.unpack_panels(self.argument(tensor), native.buffer(rows), out, threads)
        return codes, scale_values(scales, format) if self.byte_scales else scales


LAYOUTS = [Panels(*flags) for flags in itertools.product((True, False), repeat=4)]


def is_prepared(q: QuantizedTensor) -> bool:
    """Whether the kernels can read `q` as it is."""
    layout = storage(q).layout
    return isinstance(layout, Panels) and not layout.is_outdated(q)


def _unpack_older_e2m3(tensor: QuantizedTensor, rows: Tensor | None) -> tuple[Tensor, Tensor]:
    """Reads it as E3M2, from which it differs only in the order of each line's bytes."""
    own, layout = storage(tensor), Panels(ordinary=False, byte_scales=False)
    codes = own.codes.reshape(-1, _PANEL_ROWS, 2, 2).transpose(1, 2).reshape(own.codes.shape)
    twin = from_storage(FORMATS["mxfp6_e3m2"], own.shape, codes, own.scales, None, layout)
    return layout.unpack(twin, rows)


def prepare(q: QuantizedTensor, over: QuantizedTensor | None = None) -> QuantizedTensor:
    if is_prepared(q):
        return q if over is None else copy_over(q, over)
    source = with_byte_scales(unprepared(q))
    format, (*stack, rows, columns) = format_of(source), q.shape
    panels = (rows + _PANEL_ROWS - 1) // _PANEL_ROWS
    byte_scales = format != format_of(q)
    spare = None if over is None else storage(over).layout
    if over is not None and isinstance(spare, Panels) and spare.byte_scales == byte_scales:
        codes, scales = storage(over).codes, storage(over).scales
    else:
        codes = _allocate((*stack, panels, _PANEL_ROWS * storage(source).codes.shape[-1]))
        scales = storage(source).scales.new_empty(
            *stack, panels, _PANEL_ROWS * format.blocks(columns)
        )

    target = from_storage(format, q.shape, codes, scales, storage(q).global_scale)
    threads = torch.get_num_threads()
    kind = native.core.pack_panels(native.argument(source), native.argument(target), threads)
    return prepared_in(q, codes, scales, Panels(kind > 0, byte_scales, kind > 1, recoded=True))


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
