"""Cutting and joining tensors, packed or not, without changing any value."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..ops.codec import dequantize
from ..tensor import (
    QuantizedTensor,
    format_of,
    from_storage,
)
from .checkpoint import AnyTensor

_SLAB_VALUES = 1 << 20  # as float32, a slab stays in cache between passes


def slabs(shape: Sequence[int]) -> Iterator[slice]:
    """Runs of rows, counted through the stack."""
    rows, step = math.prod(shape[:-1]), max(_SLAB_VALUES // max(shape[-1], 1), 1)
    return (slice(first, first + step) for first in range(0, rows, step))


def by_rows(q: QuantizedTensor) -> QuantizedTensor:
    """The same values, with scales and a global scale for each row."""
    scales, global_scale = q.scales, q.global_scale
    if format_of(q).block_rows > 1:
        scales = scales.repeat_interleave(format_of(q).block_rows, -2)[..., : q.shape[-2], :]
    if global_scale is not None:
        global_scale = global_scale.expand(*q.shape[:-1], 1)
    return from_storage(format_of(q).by_rows(), q.shape, q.codes, scales, global_scale)


def _rearranged(
    parts: Sequence[QuantizedTensor], arrange: Callable[[list[Tensor]], Tensor]
) -> QuantizedTensor:
    """Does one thing to the codes, the scales and the global scales."""
    format, columns = format_of(parts[0]), parts[0].shape[-1]
    codes, scales = arrange([q.codes for q in parts]), arrange([q.scales for q in parts])
    global_scale = None
    if format.has_global_scale:
        global_scale = arrange([s for q in parts if (s := by_rows(q).global_scale) is not None])
        if (global_scale == global_scale[..., :1, :]).all():
            global_scale = global_scale[..., :1, :]
    return QuantizedTensor(format.name, codes, scales, (*codes.shape[:-1], columns), global_scale)


def take(values: AnyTensor, axis: int, index: int | slice | Tensor) -> AnyTensor:
    """Indexes one axis, which for a packed tensor is not the last."""
    where = (*[slice(None)] * axis, index)
    if isinstance(values, Tensor):
        return values[where]
    source = by_rows(values) if axis == len(values.shape) - 2 else values
    return _rearranged([source], lambda parts: parts[0][where])


def concatenate(parts: Sequence[AnyTensor], axis: int) -> AnyTensor:
    """Joins tensors of one format: floats along any axis, and packed ones along their rows."""
    packed = [part for part in parts if isinstance(part, QuantizedTensor)]
    if not packed:
        return torch.cat([part for part in parts if isinstance(part, Tensor)], axis)
    if any(q.shape[-2] % format_of(q).block_rows for q in packed):
        packed = [by_rows(q) for q in packed]
    return _rearranged(packed, lambda tensors: torch.cat(tensors, axis))


def stack(count: int, read: Callable[[int], AnyTensor]) -> AnyTensor:
    first = read(0)
    if isinstance(first, QuantizedTensor):
        return _rearranged([first, *map(read, range(1, count))], torch.stack)  # type: ignore[list-item]
    stacked = first.new_empty(count, *first.shape)  # filled in turn, so that it is held only once
    for index in range(count):
        stacked[index] = read(index) if index else first  # type: ignore[assignment]
    return stacked


def _as_matrix(values: AnyTensor) -> AnyTensor:
    if isinstance(values, Tensor):
        return values.flatten(0, -2)
    return _rearranged([by_rows(values)], lambda parts: parts[0].flatten(0, -2))


def float_slabs(values: AnyTensor) -> Iterator[tuple[slice, Tensor]]:
    matrix = _as_matrix(values)
    for rows in slabs(values.shape):
        slab = take(matrix, 0, rows)
        yield rows, slab.float() if isinstance(slab, Tensor) else dequantize(slab)
