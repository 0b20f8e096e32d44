"""Cutting, joining and re-expressing tensors, packed or not, without changing any value."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..backends.reference.scales import as_e8m0, scale_values
from ..formats import E4M3, FORMATS, Format
from ..models.packing import check_finite
from ..ops.codec import dequantize, quantize
from ..tensor import QuantizedTensor
from .checkpoint import Values

_SLAB_VALUES = 1 << 20  # as float32, a slab stays in cache between passes


def slabs(shape: Sequence[int]) -> Iterator[slice]:
    """Runs of rows, counted through the stack."""
    rows, step = math.prod(shape[:-1]), max(_SLAB_VALUES // max(shape[-1], 1), 1)
    return (slice(first, first + step) for first in range(0, rows, step))


def by_rows(q: QuantizedTensor) -> QuantizedTensor:
    """The same values, with scales and a global scale for each row."""
    scales, global_scale = q.scales, q.global_scale
    if q._format.block_rows > 1:
        scales = scales.repeat_interleave(q._format.block_rows, -2)[..., : q.shape[-2], :]
    if global_scale is not None:
        global_scale = global_scale.expand(*q.shape[:-1], 1)
    return QuantizedTensor._of(q._format.by_rows(), q.shape, q.codes, scales, global_scale)


def _rearranged(
    parts: Sequence[QuantizedTensor], arrange: Callable[[list[Tensor]], Tensor]
) -> QuantizedTensor:
    """Does one thing to the codes, the scales and the global scales."""
    format, columns = parts[0]._format, parts[0].shape[-1]
    codes, scales = arrange([q.codes for q in parts]), arrange([q.scales for q in parts])
    global_scale = None
    if format.has_global_scale:
        global_scale = arrange([s for q in parts if (s := by_rows(q).global_scale) is not None])
        if (global_scale == global_scale[..., :1, :]).all():
            global_scale = global_scale[..., :1, :]
    return QuantizedTensor(format.name, codes, scales, (*codes.shape[:-1], columns), global_scale)


def take(values: Values, axis: int, index: int | slice | Tensor) -> Values:
    """Indexes one axis, which for a packed tensor is not the last."""
    where = (*[slice(None)] * axis, index)
    if isinstance(values, Tensor):
        return values[where]
    source = by_rows(values) if axis == len(values.shape) - 2 else values
    return _rearranged([source], lambda parts: parts[0][where])


def concatenate(parts: Sequence[Values], axis: int) -> Values:
    """Joins tensors of one format: floats along any axis, and packed ones along their rows."""
    packed = [part for part in parts if isinstance(part, QuantizedTensor)]
    if not packed:
        return torch.cat([part for part in parts if isinstance(part, Tensor)], axis)
    if any(q.shape[-2] % q._format.block_rows for q in packed):
        packed = [by_rows(q) for q in packed]
    return _rearranged(packed, lambda tensors: torch.cat(tensors, axis))


def stack(count: int, read: Callable[[int], Values]) -> Values:
    first = read(0)
    if isinstance(first, QuantizedTensor):
        return _rearranged([first, *map(read, range(1, count))], torch.stack)  # type: ignore[list-item]
    stacked = first.new_empty(count, *first.shape)  # filled in turn, so that it is held only once
    for index in range(count):
        stacked[index] = read(index) if index else first  # type: ignore[assignment]
    return stacked


def _as_matrix(values: Values) -> Values:
    if isinstance(values, Tensor):
        return values.flatten(0, -2)
    return _rearranged([by_rows(values)], lambda parts: parts[0].flatten(0, -2))


def float_slabs(values: Values) -> Iterator[tuple[slice, Tensor]]:
    matrix = _as_matrix(values)
    for rows in slabs(values.shape):
        slab = take(matrix, 0, rows)
        yield rows, slab.float() if isinstance(slab, Tensor) else dequantize(slab)


def is_exact_in(values: Values, dtype: torch.dtype) -> bool:
    if isinstance(values, Tensor) and values.dtype == dtype:
        return True
    if isinstance(values, Tensor) and (values.ndim < 2 or values.dtype == torch.float64):
        return torch.equal(values.to(dtype).to(values.dtype), values)
    return all(torch.equal(slab.to(dtype).float(), slab) for _, slab in float_slabs(values))


def exact_floats(q: QuantizedTensor) -> Tensor:
    """The values in bfloat16 if it holds them, and otherwise in float32."""
    return dequantize(q, torch.bfloat16 if is_exact_in(q, torch.bfloat16) else torch.float32)


def survives_as_floats(q: QuantizedTensor) -> bool:
    """Whether `repack` can find codes for these values again."""
    return q._format.scale == "e8m0" and not (q.format == "mxint8" and (q.codes == 128).any())


def repack(name: str, values: Values, format: Format) -> QuantizedTensor:
    """Values that an MX format held, in that format again."""
    shape = tuple(values.shape)
    codes = torch.empty(format.codes_shape(shape), dtype=torch.uint8)
    scales = torch.empty(format.scales_shape(shape), dtype=torch.uint8)
    for rows, slab in float_slabs(values):
        # The default rule mostly finds the very bytes. rceil always finds the values, since no
        # scale that held them is smaller than its choice.
        attempts = (quantize(slab, format.name, rule) for rule in (format.default_rule, "rceil"))
        found = next((q for q in attempts if torch.equal(dequantize(q), slab)), None)
        if found is None or format.scale != "e8m0":
            raise ValueError(
                f"{name} is recorded as {format.name}, but holds other values; it has been "
                "changed or damaged since it was saved"
            )
        codes.flatten(0, -2)[rows], scales.flatten(0, -2)[rows] = found.codes, found.scales
    return QuantizedTensor(format.name, codes, scales, shape)


def are_powers_of_two(scales: Tensor) -> bool:
    """Zero counts too, as the scale of a block of zeros."""
    return bool((as_e8m0(scales)[1] | (scales == 0)).all())


def as_mxint8(q: QuantizedTensor) -> QuantizedTensor:
    """From int8_g32 with scales that `are_powers_of_two`."""
    vanished, codes = q.scales == 0, q.codes
    if vanished.any():
        codes = codes.unflatten(-1, (-1, 32)).masked_fill(vanished[..., None], 0).flatten(-2)
    exponents = as_e8m0(q.scales)[0].masked_fill(vanished, 0)
    return QuantizedTensor._of(FORMATS["mxint8"], q.shape, codes, exponents, None)


def check_values(name: str, values: Values) -> None:
    """Refuses a NaN or an infinity."""
    if isinstance(values, Tensor):
        if values.is_floating_point():
            check_finite(name, values)
        return
    check_scales(name, values)
    element = values._format.element
    if element.bits == E4M3.bits and not element.is_integer and values.codes.numel():
        check_finite(name, torch.tensor(element.value(int((values.codes & 127).max()))))


def check_scales(name: str, q: QuantizedTensor) -> None:
    """`quantize` gives a block with a NaN or an infinity a NaN scale, so this finds those too."""
    scales = q.scales
    if scales.dtype == torch.uint8 and scales.numel():  # NaN is the last byte, or two bytes
        scales = (scales & 127 if q._format.scale == "e4m3" else scales).max()[None]
    check_finite(name, scale_values(scales, q._format))
    if q.global_scale is not None:
        check_finite(name, q.global_scale)
