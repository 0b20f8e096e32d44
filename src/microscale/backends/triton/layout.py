"""The layout of prepared weights on a GPU, in which one step of a GEMM reads long runs of memory.

With `slabs`, K is padded to a multiple of 128, and a matrix's codes are [K / 128, N, bytes]. Each
slab is laid out as a matrix of 128 columns would be. Without them a step reads only 64 bytes of
each row of 4-bit codes, and an H100's memory then gives 70% of its speed. 8-bit codes do not need
slabs, and stay row-major.

`halves`, `fragments` and `pairs` name the order of the codes within a row: see orders.py.

Scales are column-major. With `scale_words`, four byte scales of a row share an int32. With
`fragments`, one more word follows each row's scales: see `_row_scales`.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...formats import E2M1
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
from . import orders, runtime
from .orders import Order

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
    pairs: bool = False
    ordinary = True

    @property
    def name(self) -> str:
        marks = {
            "-halves": self.halves,
            "-fragments": self.fragments,
            "-e8m0": self.byte_scales,
            "-words": self.scale_words,
            "-slabs": self.slabs,
            "-pairs": self.pairs,
        }
        return "triton-rows" + "".join(mark for mark, is_set in marks.items() if is_set)

    @property
    def order(self) -> Order:
        if self.fragments or self.pairs:
            return "fragments" if self.fragments else "pairs"
        return "halves" if self.halves else "public"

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
        if self.order != "public":
            codes = codes.contiguous()
            _by_chunks(codes, partial(orders.restore, self.order, format.element), codes)
        codes = codes.flatten(1)[:, : format.padded(k) * bits // 8].contiguous()
        if self.scale_words:
            scales = from_words(scales)[:, : format.blocks(k)].contiguous()
        return codes, scale_values(scales, format) if self.byte_scales else scales


LAYOUTS = [Rows(*flags) for flags in itertools.product((True, False), repeat=6)]


def prepare(q: QuantizedTensor, over: QuantizedTensor | None = None) -> QuantizedTensor:
    if over is not None:
        return copy_over(prepare(q), over)
    layout = storage(q).layout
    if isinstance(layout, Rows) and not layout.is_outdated(q):
        return q
    source, target = with_byte_scales(unprepared(q)), runtime.target_of(q.device)
    codes, scales, format = source.codes, source.scales, format_of(source)
    bits, scale_words, slabs = format.element.bits, _takes_scale_words(source), _takes_slabs(source)
    order: Order = "public"
    if _may_rearrange(source) and format.block % 32 == 0:  # NVFP4's blocks are too short.
        order = "pairs" if bits == 6 and slabs else "halves"
        # Fragments are decoded in PTX, so they would gain nothing on AMD.
        if format.element == E2M1 and scale_words and slabs and target.capability:
            order = "fragments"
    if scale_words:
        scales = to_words(scales)
    if order == "fragments":
        scales = torch.cat([scales, _row_scales(source)], -1)
    scales = scales.mT.clone(memory_format=torch.contiguous_format).mT
    if slabs:
        codes = _to_slabs(codes, _SLAB * bits // 8)
    else:
        codes = codes.clone(memory_format=torch.contiguous_format)
    if order != "public":
        _by_chunks(codes, partial(orders.reorder, order, format.element), codes)
    if slabs:
        codes = codes.view(*q.shape[:-1], codes.shape[-3] * codes.shape[-1])
    layout = Rows(
        halves=order == "halves",
        byte_scales=format != format_of(q),
        scale_words=scale_words,
        fragments=order == "fragments",
        slabs=slabs,
        pairs=order == "pairs",
    )
    return prepared_in(q, codes, scales, layout)


def _may_rearrange(q: QuantizedTensor) -> bool:
    """8-bit codes gain nothing, and the block-scaled MMA reads FP4 in the public layout."""
    element = format_of(q).element
    is_block_scaled = element == E2M1 and runtime.target_of(q.device).has_block_scales
    return element.bits in (4, 6) and not is_block_scaled


def _takes_slabs(q: QuantizedTensor) -> bool:
    """Offsets within a matrix of slabs are int32."""
    n, k = q.shape[-2:]
    nbytes = n * (k + _SLAB) * format_of(q).element.bits // 8
    return _may_rearrange(q) and k >= _SLAB and nbytes < 1 << 31


def _takes_scale_words(q: QuantizedTensor) -> bool:
    """A row shorter than one step has no loads to prefetch, and would be much padded."""
    return format_of(q).scale != "float32" and q.shape[-1] >= 128


def _row_scales(q: QuantizedTensor) -> Tensor:
    """Returns the float32 bits [..., N, 1] of a scale that divides each row into E4M3 values.

    Such a power of two exists if the scales of the row's nonzero blocks span at most 11 exponents.
    Other rows get NaN, and those with a NaN scale get a NaN with the sign bit. These marks are
    data, not a part of the layout, so a CUDA graph stays right when new weights overwrite the old.
    """
    magnitudes = q.codes.new_empty(q.scales.shape)
    _by_chunks(q.codes, _block_magnitudes, magnitudes)
    is_zero = magnitudes == 0
    lowest = q.scales.masked_fill(is_zero, 255).amin(-1, keepdim=True).int()
    highest = q.scales.masked_fill(is_zero, 0).amax(-1, keepdim=True).int()
    least = (highest - 11).clamp(min=0)
    bits = ((least + 5) << 23).masked_fill(lowest < least, _NAN_BITS)
    return bits.masked_fill(q.scales.amax(-1, keepdim=True) == 255, _NAN_BITS - (1 << 31))


def _block_magnitudes(packed: Tensor) -> Tensor:
    return (packed & 0x77).unflatten(1, (-1, 16)).amax(-1)


def _by_chunks(codes: Tensor, convert: Callable[[Tensor], Tensor], out: Tensor) -> None:
    """Converts each row of `codes` to one of `out`, which is contiguous and may be `codes`."""
    if out.numel():
        step = max(_CHUNK_BYTES // codes.shape[-1], 1)
        chunks = (rows.reshape(-1, rows.shape[-1]).split(step) for rows in (codes, out))
        for source, target in zip(*chunks, strict=True):
            target.copy_(convert(source))


def _to_slabs(codes: Tensor, width: int) -> Tensor:
    """Returns a copy as [..., slabs, N, width], without a temporary of that size."""
    *stack, n, length = codes.shape
    slabs, whole = codes.new_zeros(*stack, -(-length // width), n, width), length // width
    body, tail = codes.tensor_split([whole * width], -1)
    slabs[..., :whole, :, :] = body.unflatten(-1, (whole, width)).transpose(-2, -3)
    slabs[..., -1, :, : tail.shape[-1]] = tail
    return slabs
