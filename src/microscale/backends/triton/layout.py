"""The layout of prepared weights on a GPU. Codes stay row-major, and scales are column-major.

A tile's scales are thus contiguous. With `halves`, 4-bit and 6-bit codes are reordered in groups
of 32, so that the bytes a thread loads hold the elements that the MMA instruction needs from it:

  4 bits  Byte j of each 16 holds element j in its low nibble, and element j + 16 in its high one.
  6 bits  A row holds the low four bits of its codes as above, and then the top two bits: byte j
          of each 8 holds them for elements j, j + 8, j + 16 and j + 24, from its low end.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...formats import E2M1
from ...numerics.elements import regroup
from ...numerics.scales import scale_values
from ...tensor import (
    QuantizedTensor,
    copy_over,
    format_of,
    from_storage,
    prepared_in,
    storage,
    take_rows,
    unprepared,
)
from ..byte_scales import stored_format, with_byte_scales
from . import runtime

# Codes are rearranged in chunks of this size, because the temporaries are about 30 times larger.
_CHUNK_BYTES = 1 << 22


@dataclass(frozen=True)
class Rows:
    halves: bool
    byte_scales: bool
    ordinary = True

    @property
    def name(self) -> str:
        return "triton-rows" + "-halves" * self.halves + "-e8m0" * self.byte_scales

    def stored(self, q: QuantizedTensor) -> QuantizedTensor:
        """Wraps the prepared codes and scales as they are, in the format of the stored scales."""
        format, own = stored_format(q, self.byte_scales), storage(q)
        return from_storage(format, q.shape, own.codes, own.scales, own.global_scale)

    def unpack(self, tensor: QuantizedTensor, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        if rows is None:
            rows = torch.arange(math.prod(tensor.shape[:-1]), device=tensor.device)
        taken = take_rows(self.stored(tensor), rows)
        codes, format = taken.codes, format_of(taken)
        codes = _rearrange(codes, format.element.bits, to_halves=False) if self.halves else codes
        return codes, scale_values(taken.scales, format) if self.byte_scales else taken.scales


LAYOUTS = [Rows(halves, e8m0) for halves in (True, False) for e8m0 in (True, False)]


def prepare(q: QuantizedTensor, over: QuantizedTensor | None = None) -> QuantizedTensor:
    if over is not None:
        return copy_over(prepare(q), over)
    if isinstance(storage(q).layout, Rows):
        return q
    source = with_byte_scales(unprepared(q))
    format = format_of(source)
    bits = format.element.bits
    # The block-scaled MMA reads FP4 in the public order. NVFP4's blocks are too short for halves.
    public_order = format.element == E2M1 and runtime.target_of(q.device).has_block_scales
    halves = bits in (4, 6) and format.block % 32 == 0 and not public_order
    if halves:
        codes = _rearrange(source.codes, bits, to_halves=True)
    else:
        codes = source.codes.clone(memory_format=torch.contiguous_format)
    scales = source.scales.mT.clone(memory_format=torch.contiguous_format).mT
    return prepared_in(q, codes, scales, Rows(halves, byte_scales=format != format_of(q)))


def _rearrange(codes: Tensor, bits: int, to_halves: bool) -> Tensor:
    result = torch.empty(codes.shape, dtype=torch.uint8, device=codes.device)
    if result.numel():
        width = codes.shape[-1]
        step = max(_CHUNK_BYTES // width, 1)
        row_chunks = codes.reshape(-1, width).split(step), result.view(-1, width).split(step)
        for source, target in zip(*row_chunks, strict=True):
            target.copy_(_to_halves(source, bits) if to_halves else _from_halves(source, bits))
    return result


def _transpose_blocks(fields: Tensor, rows: int) -> Tensor:
    """Reorders every 32 consecutive values of a row by transposing them as [rows, 32 // rows]."""
    return fields.reshape(len(fields), -1, rows, 32 // rows).mT.flatten(1)


def _to_halves(packed: Tensor, bits: int) -> Tensor:
    codes = regroup(packed, 8, bits)
    planes = [regroup(_transpose_blocks(codes & 15, 2), 4, 8)]
    if bits == 6:
        planes.append(regroup(_transpose_blocks(codes >> 4, 4), 2, 8))
    return torch.cat(planes, dim=1)


def _from_halves(planes: Tensor, bits: int) -> Tensor:
    low_bytes = planes.shape[1] * 4 // bits
    codes = _transpose_blocks(regroup(planes[:, :low_bytes], 8, 4), 16)
    if bits == 6:
        codes |= _transpose_blocks(regroup(planes[:, low_bytes:], 8, 2), 8) << 4
    return regroup(codes, bits, 8)
