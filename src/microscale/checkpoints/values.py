"""Lossless operations on float and packed tensors: slicing, joining, repacking and checking."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..formats import FORMATS, Format
from ..models.packing import check_finite
from ..numerics.elements import regroup
from ..numerics.scales import as_e8m0, scale_values
from ..ops.codec import dequantize, quantize
from ..tensor import QuantizedTensor, format_of, from_storage
from .checkpoint import AnyTensor

_CHUNK_VALUES = 1 << 20  # A float32 chunk of this size stays in cache between passes.


def chunks(shape: Sequence[int]) -> Iterator[slice]:
    """Splits the rows of a tensor, with its leading axes flattened, into cache-sized slices."""
    rows, step = math.prod(shape[:-1]), max(_CHUNK_VALUES // max(shape[-1], 1), 1)
    return (slice(first, first + step) for first in range(0, rows, step))


def by_rows(q: QuantizedTensor) -> QuantizedTensor:
    """Returns the same values with block scales and any global scale repeated for each row."""
    scales, global_scale = q.scales, q.global_scale
    if format_of(q).block_rows > 1:
        scales = scales.repeat_interleave(format_of(q).block_rows, -2)[..., : q.shape[-2], :]
    if global_scale is not None:
        global_scale = global_scale.expand(*q.shape[:-1], 1)
    return from_storage(format_of(q).by_rows(), q.shape, q.codes, scales, global_scale)


def _rearranged(
    parts: Sequence[QuantizedTensor], arrange: Callable[[list[Tensor]], Tensor]
) -> QuantizedTensor:
    """Applies `arrange` to the parts' codes, to their scales, and to their global scales."""
    format, columns = format_of(parts[0]), parts[0].shape[-1]
    codes, scales = arrange([q.codes for q in parts]), arrange([q.scales for q in parts])
    global_scale = None
    if format.has_global_scale:
        global_scale = arrange([s for q in parts if (s := by_rows(q).global_scale) is not None])
        if (global_scale == global_scale[..., :1, :]).all():
            global_scale = global_scale[..., :1, :]
    return QuantizedTensor(format.name, codes, scales, (*codes.shape[:-1], columns), global_scale)


def take(values: AnyTensor, axis: int, index: int | slice | Tensor) -> AnyTensor:
    """Indexes `values` along `axis`, which cannot be the last axis of a packed tensor."""
    where = (*[slice(None)] * axis, index)
    if isinstance(values, Tensor):
        return values[where]
    source = by_rows(values) if axis == len(values.shape) - 2 else values
    return _rearranged([source], lambda parts: parts[0][where])


def concatenate(parts: Sequence[AnyTensor], axis: int) -> AnyTensor:
    """Joins tensors of one format: floats along any axis, and packed tensors along their rows."""
    if len(parts) == 1:
        return parts[0]
    packed = [part for part in parts if isinstance(part, QuantizedTensor)]
    if not packed:
        return torch.cat([part for part in parts if isinstance(part, Tensor)], axis)
    if any(q.shape[-2] % format_of(q).block_rows for q in packed):
        packed = [by_rows(q) for q in packed]
    return _rearranged(packed, lambda tensors: torch.cat(tensors, axis))


def stack(count: int, read: Callable[[int], AnyTensor]) -> AnyTensor:
    """Stacks the experts `read(0)` to `read(count - 1)`, each [N, K], into [count, N, K]."""
    first = read(0)
    if isinstance(first, QuantizedTensor):
        return _rearranged([first, *map(read, range(1, count))], torch.stack)  # type: ignore[list-item]
    stacked = first.new_empty(count, *first.shape)  # Filling in place avoids a second copy.
    for index in range(count):
        stacked[index] = read(index) if index else first  # type: ignore[assignment]
    return stacked


def join_runs(runs: Sequence[QuantizedTensor]) -> QuantizedTensor:
    """Joins consecutive runs of a stack's experts, each [e, N, K], into the whole stack."""
    return runs[0] if len(runs) == 1 else _rearranged(runs, torch.cat)


def unstack(values: AnyTensor, keys: list[list[str]]) -> list[tuple[str, Any]]:
    """Splits [E, N, K] into named matrices: expert e's rows divide evenly among `keys[e]`."""
    matrices = []
    for index, expert_keys in enumerate(keys):
        expert = take(values, 0, index)
        matrices += [
            (key, _part(expert, part, len(expert_keys))) for part, key in enumerate(expert_keys)
        ]
    return matrices


def _part(matrix: AnyTensor, part: int, parts: int) -> AnyTensor:
    """Returns one of a matrix's equal runs of rows, in its own format unless that cuts a block."""
    rows = matrix.shape[0] // parts
    if parts == 1:
        return matrix
    if isinstance(matrix, Tensor) or (block := format_of(matrix).block_rows) == 1 or rows % block:
        return take(matrix, 0, slice(part * rows, (part + 1) * rows))
    return _rearranged([matrix], lambda tensors: tensors[0].chunk(parts)[part])


def as_matrix(values: AnyTensor) -> AnyTensor:
    if isinstance(values, Tensor):
        return torch.atleast_2d(values).flatten(0, -2)
    return _rearranged([by_rows(values)], lambda parts: parts[0].flatten(0, -2))


def float_chunks(values: AnyTensor) -> Iterator[tuple[slice, Tensor]]:
    matrix = as_matrix(values)
    for rows in chunks(values.shape):
        chunk = take(matrix, 0, rows)
        yield rows, chunk.float() if isinstance(chunk, Tensor) else dequantize(chunk)


def is_exact_in(values: AnyTensor, dtype: torch.dtype) -> bool:
    if isinstance(values, Tensor) and values.dtype == dtype:
        return True
    if isinstance(values, Tensor) and (values.ndim < 2 or values.dtype == torch.float64):
        return torch.equal(values.to(dtype).to(values.dtype), values)
    return all(torch.equal(chunk.to(dtype).float(), chunk) for _, chunk in float_chunks(values))


def exact_floats(q: QuantizedTensor) -> Tensor:
    """Dequantizes to bfloat16 if that is exact, and otherwise to float32."""
    return dequantize(q, torch.bfloat16 if is_exact_in(q, torch.bfloat16) else torch.float32)


def can_repack(format: Format) -> bool:
    """Whether quantizing this format's dequantized values again can reproduce them exactly."""
    return format.scale == "e8m0" and format.block_rows == 1


def survives_as_floats(q: QuantizedTensor) -> bool:
    """Whether `repack` can recover this tensor from its dequantized values."""
    element = format_of(q).element
    if not can_repack(format_of(q)):
        return False
    # `quantize` never produces a code beyond the largest value, such as int8's -128.
    magnitudes = (abs(element.value(code)) for code in range(1 << element.bits))
    beyond = [code for code, value in enumerate(magnitudes) if element.largest < value < math.inf]
    if not beyond:
        return True
    codes = q.codes if element.bits == 8 else regroup(q.codes, 8, element.bits)
    return not any((codes == code).any() for code in beyond)


def repack(name: str, values: AnyTensor, format: Format) -> QuantizedTensor:
    """Recovers an MX tensor from its dequantized values, or raises if they do not fit `format`."""
    shape = tuple(values.shape)
    codes = torch.empty(format.codes_shape(shape), dtype=torch.uint8)
    scales = torch.empty(format.scales_shape(shape), dtype=torch.uint8)
    for rows, chunk in float_chunks(values):
        # The default rule usually reproduces the original bytes. rceil always reproduces the
        # values, because it picks the smallest scale that can hold the block.
        attempts = (quantize(chunk, format.name, rule) for rule in (format.default_rule, "rceil"))
        found = next((q for q in attempts if torch.equal(dequantize(q), chunk)), None)
        if found is None or not can_repack(format):
            raise ValueError(
                f"{name} is recorded as {format.name}, but holds other values; it has been "
                "changed or damaged since it was saved"
            )
        codes.flatten(0, -2)[rows], scales.flatten(0, -2)[rows] = found.codes, found.scales
    return QuantizedTensor(format.name, codes, scales, shape)


def are_powers_of_two(scales: Tensor) -> bool:
    """Whether every scale is a power of two or zero, which is the scale of an all-zero block."""
    return bool((as_e8m0(scales)[1] | (scales == 0)).all())


def as_mxint8(q: QuantizedTensor) -> QuantizedTensor:
    """Converts an int8_g32 tensor to MXINT8. Its scales must pass `are_powers_of_two`."""
    vanished, codes = q.scales == 0, q.codes
    if vanished.any():
        codes = codes.unflatten(-1, (-1, 32)).masked_fill(vanished[..., None], 0).flatten(-2)
    exponents = as_e8m0(q.scales)[0].masked_fill(vanished, 0)
    return from_storage(FORMATS["mxint8"], q.shape, codes, exponents, None)


def check_values(name: str, values: AnyTensor) -> None:
    """Raises if the tensor holds a NaN or an infinity."""
    if isinstance(values, Tensor):
        # A scalar may be a bound, as in Gemma 4's audio tower, where infinity means no clipping.
        if values.is_floating_point() and (values.ndim or values.isnan()):
            check_finite(name, values)
        return
    check_scales(name, values)
    element = format_of(values).element
    largest_code = (1 << element.bits - 1) - 1
    if math.isfinite(element.value(largest_code)) or not values.codes.numel():
        return
    # NaN and infinity have the highest codes once the sign bit is cleared, so check the maximum.
    codes = values.codes if element.bits == 8 else regroup(values.codes, 8, element.bits)
    check_finite(name, torch.tensor(element.value(int((codes & largest_code).max()))))


def check_scales(name: str, q: QuantizedTensor) -> None:
    """Raises on a NaN scale, which `quantize` gives to any block with a NaN or an infinity."""
    scales = q.scales
    if scales.dtype == torch.uint8 and scales.numel():  # NaN has the highest code, sign aside.
        scales = (scales & 127 if format_of(q).scale == "e4m3" else scales).max()[None]
    check_finite(name, scale_values(scales, format_of(q)))
    if q.global_scale is not None:
        check_finite(name, q.global_scale)
