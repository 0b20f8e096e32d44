"""The layout of prepared weights on a GPU, in which one step of a GEMM reads long runs of memory.

With `slabs`, K is padded to a multiple of 128, and a matrix's codes are [K / 128, N, bytes]. Each
slab is laid out as a matrix of 128 columns would be. Without them a step reads only 64 bytes of
each row of 4-bit codes, and an H100's memory then gives 70% of its speed. 8-bit codes do not need
slabs, and stay row-major.

Scales are column-major. With `scale_words`, four byte scales of a row share an int32.

4-bit and 6-bit codes are reordered, so that the bytes a thread loads hold the elements that the
MMA instruction needs from it. With `halves`, in groups of 32:

  4 bits  Byte j of each 16 holds element j in its low nibble, and element j + 16 in its high one.
  6 bits  A row holds the low four bits of its codes as above, and then the top two bits: byte j
          of each 8 holds them for elements j, j + 8, j + 16 and j + 24, from its low end.

With `fragments`, which is for MXFP4, word j of each 8
holds elements 2j and 2j + 1 of each 16. Their magnitudes are the low three bits of its nibbles, in
order. The signs of the first four are bit 7 of its bytes, and those of the others are bit 3. One
more word follows each row's scales: see `_row_scales`.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ...formats import E2M1
from ...numerics.elements import regroup
from ...numerics.scales import from_words, scale_values, to_words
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
from . import runtime
from .heuristics import Order

# Codes are rearranged in chunks of this size, because the temporaries are about 30 times larger.
_CHUNK_BYTES = 1 << 22
_SLAB = 128
_NAN_BITS = 0x7FC00000


@dataclass(frozen=True)
class Rows:
    halves: bool
    byte_scales: bool
    scale_words: bool = False  # Earlier pickles lack the fields from here on, and get the defaults.
    fragments: bool = False
    slabs: bool = False
    ordinary = True

    @property
    def name(self) -> str:
        marks = {
            "-halves": self.halves,
            "-fragments": self.fragments,
            "-e8m0": self.byte_scales,
            "-words": self.scale_words,
            "-slabs": self.slabs,
        }
        return "triton-rows" + "".join(mark for mark, is_set in marks.items() if is_set)

    @property
    def order(self) -> Order:
        return "fragments" if self.fragments else "halves" if self.halves else "public"

    def is_outdated(self, tensor: QuantizedTensor) -> bool:
        """Whether `prepare` now does more. The kernels still read the tensor, if slower."""
        stored = self.stored(tensor)
        lacks_words = not self.scale_words and _takes_scale_words(stored)
        return lacks_words or (not self.slabs and _takes_slabs(stored))

    def stored(self, q: QuantizedTensor) -> QuantizedTensor:
        """Wraps the prepared codes and scales as they are, in the format of the stored scales."""
        format, own = stored_format(q, self.byte_scales), storage(q)
        return from_storage(format, q.shape, own.codes, own.scales, own.global_scale)

    def unpack(self, tensor: QuantizedTensor, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        if rows is None:
            rows = torch.arange(math.prod(tensor.shape[:-1]), device=tensor.device)
        stored = self.stored(tensor)
        format, (n, k) = format_of(stored), tensor.shape[-2:]
        bits, matrix, row = format.element.bits, rows // n, rows % n
        matrices = math.prod(tensor.shape[:-2])
        slabs, width = (
            (-(-k // _SLAB), _SLAB * bits // 8) if self.slabs else (1, stored.codes.shape[-1])
        )
        codes = stored.codes.reshape(matrices, slabs, n, width)[matrix, :, row]
        scales = stored.scales.reshape(matrices, *stored.scales.shape[-2:])
        scales = scales[matrix, row // format.block_rows]
        if self.halves:
            codes = _by_chunks(codes, partial(_from_halves, bits=bits))
        if self.fragments:
            codes = _by_chunks(codes, _from_fragments)
        codes = codes.flatten(1)[:, : format.padded(k) * bits // 8].contiguous()
        if self.scale_words:
            scales = from_words(scales)[:, : format.blocks(k)].contiguous()
        return codes, scale_values(scales, format) if self.byte_scales else scales


LAYOUTS = [Rows(*flags) for flags in itertools.product((True, False), repeat=5)]


def prepare(q: QuantizedTensor, over: QuantizedTensor | None = None) -> QuantizedTensor:
    if over is not None:
        return copy_over(prepare(q), over)
    layout = storage(q).layout
    if isinstance(layout, Rows) and not layout.is_outdated(q):
        return q
    source, target = with_byte_scales(unprepared(q)), runtime.target_of(q.device)
    codes, scales, format = source.codes, source.scales, format_of(source)
    bits, scale_words, slabs = format.element.bits, _takes_scale_words(source), _takes_slabs(source)
    reorders = _may_rearrange(source) and format.block % 32 == 0  # NVFP4's blocks are too short.
    # Fragments are decoded in PTX, so they would gain nothing on AMD.
    fragments = (
        reorders and format.element == E2M1 and scale_words and slabs and target.capability > 0
    )
    if scale_words:
        scales = to_words(scales)
    if slabs:
        codes = _to_slabs(codes, _SLAB * bits // 8)
    if fragments:
        scales = torch.cat([scales, _row_scales(source)], -1)
        codes = _by_chunks(codes, _to_fragments)
    elif reorders:
        codes = _by_chunks(codes, partial(_to_halves, bits=bits))
    else:
        codes = codes.clone(memory_format=torch.contiguous_format)
    if slabs:
        codes = codes.view(*q.shape[:-1], codes.shape[-3] * codes.shape[-1])
    scales = scales.mT.clone(memory_format=torch.contiguous_format).mT
    layout = Rows(reorders and not fragments, format != format_of(q), scale_words, fragments, slabs)
    return prepared_in(q, codes, scales, layout)


def _may_rearrange(q: QuantizedTensor) -> bool:
    """8-bit codes gain nothing, and the block-scaled MMA reads FP4 in the public layout."""
    element = format_of(q).element
    is_block_scaled = element == E2M1 and runtime.target_of(q.device).has_block_scales
    return element.bits in (4, 6) and not is_block_scaled


def _takes_slabs(q: QuantizedTensor) -> bool:
    """Offsets within a matrix of slabs are int32."""
    n, k = q.shape[-2:]
    return (
        _may_rearrange(q)
        and k >= _SLAB
        and n * (k + _SLAB) < (1 << 34) // format_of(q).element.bits
    )


def _takes_scale_words(q: QuantizedTensor) -> bool:
    """A row shorter than one step has no loads to prefetch, and would be much padded."""
    return format_of(q).scale != "float32" and q.shape[-1] >= 128


def _row_scales(q: QuantizedTensor) -> Tensor:
    """Returns the float32 bits [..., N, 1] of a scale that divides each row into E4M3 values.

    Such a power of two exists if the scales of the row's nonzero blocks span at most 11 exponents.
    Other rows get NaN, and those with a NaN scale get a NaN with the sign bit. These marks are
    data, not a part of the layout, so a CUDA graph stays right when new weights overwrite the old.
    """
    magnitudes = _by_chunks(q.codes, _block_magnitudes, width=q.scales.shape[-1])
    is_zero = magnitudes == 0
    lowest = q.scales.masked_fill(is_zero, 255).amin(-1, keepdim=True).int()
    highest = q.scales.masked_fill(is_zero, 0).amax(-1, keepdim=True).int()
    least = (highest - 11).clamp(min=0)
    bits = ((least + 5) << 23).masked_fill(lowest < least, _NAN_BITS)
    return bits.masked_fill(q.scales.amax(-1, keepdim=True) == 255, _NAN_BITS - (1 << 31))


def _block_magnitudes(packed: Tensor) -> Tensor:
    return (packed & 0x77).unflatten(1, (-1, 16)).amax(-1)


def _by_chunks(codes: Tensor, convert: Callable[[Tensor], Tensor], width: int = 0) -> Tensor:
    """Converts rows of codes to rows of `width` bytes, or by default of the same length."""
    length = codes.shape[-1]
    result = codes.new_empty(*codes.shape[:-1], width or length)
    if result.numel():
        step = max(_CHUNK_BYTES // length, 1)
        chunks = codes.reshape(-1, length).split(step), result.view(-1, width or length).split(step)
        for source, target in zip(*chunks, strict=True):
            target.copy_(convert(source))
    return result


def _to_slabs(codes: Tensor, width: int) -> Tensor:
    """Returns [..., slabs, N, width], as a view if the rows need no padding."""
    if missing := -codes.shape[-1] % width:
        codes = functional.pad(codes, (0, missing))
    return codes.unflatten(-1, (codes.shape[-1] // width, width)).transpose(-2, -3)


def _to_fragments(packed: Tensor) -> Tensor:
    pairs = packed.reshape(len(packed), -1, 4, 8).mT  # A byte is a pair, and a word has four.
    signs = torch.stack([pairs << 4, pairs], -1).flatten(-2) & 0x80
    return (pairs & 0x77 | signs[..., :4] | signs[..., 4:] >> 4).flatten(1)


def _from_fragments(packed: Tensor) -> Tensor:
    words = packed.reshape(len(packed), -1, 8, 4)
    signs = torch.cat([words, words << 4], -1) & 0x80
    return (words & 0x77 | signs[..., ::2] >> 4 | signs[..., 1::2]).mT.flatten(1)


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
