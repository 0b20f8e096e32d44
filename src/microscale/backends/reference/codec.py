"""The reference quantize and dequantize, whose bytes every kernel must match."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...formats import Format
from ...numerics import scales as rules
from ...numerics.elements import regroup, to_codes, to_values
from ...tensor import (
    QuantizedTensor,
    format_of,
    from_storage,
    global_scale_shape,
    unprepared,
)


def quantize(x: Tensor, format: Format, rule: str) -> QuantizedTensor:
    columns, matrices = x.shape[-1], torch.atleast_2d(x).float()
    values = pad(matrices, (0, format.padded(columns) - columns))
    values = values.unflatten(-1, (format.blocks(columns), format.block))

    amax = values.abs().nan_to_num(nan=math.inf, posinf=math.inf).amax(-1, keepdim=True)
    if format.block_rows > 1:
        amax = _share_between_rows(amax, format.block_rows)
    finite = amax.isfinite()
    values, amax = values.where(finite, 0.0), amax.where(finite, 0.0)

    global_scale = multiplier = None
    if format.has_global_scale:
        matrix_amax = pad(amax.flatten(-3), (0, 1)).amax(-1)  # The zero is for empty matrices.
        global_scale = rules.choose_global_scale(matrix_amax, format.element, rule)
        multiplier = global_scale[..., None, None, None]
        global_scale = global_scale.reshape(global_scale_shape(x.shape))

    scales = rules.choose(values, amax, format, rule, multiplier)
    scale = rules.scale_values(scales, format)
    elements = rules.unscale(values, scale if multiplier is None else scale * multiplier)
    codes = regroup(to_codes(elements, format.element).flatten(-2), format.element.bits, 8)

    scales = scales.where(finite, rules.NAN_SCALES[format.scale])[..., :: format.block_rows, :, 0]
    codes = codes.reshape(format.codes_shape(x.shape)).contiguous()
    scales = scales.reshape(format.scales_shape(x.shape)).contiguous()
    return from_storage(format, x.shape, codes, scales, global_scale)


def _share_between_rows(amax: Tensor, block_rows: int) -> Tensor:
    rows = amax.shape[-3]
    padded = pad(amax, (0, 0, 0, 0, 0, -rows % block_rows))
    bands = padded.unflatten(-3, (padded.shape[-3] // block_rows, block_rows)).amax(-3)
    return bands.repeat_interleave(block_rows, dim=-3)[..., :rows, :, :]


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    q = unprepared(q)
    format, columns = format_of(q), q.shape[-1]
    elements = to_values(regroup(q.codes, 8, format.element.bits), format.element)
    scale = rules.scale_values(q.scales, format)
    if format.block_rows > 1:
        scale = scale.repeat_interleave(format.block_rows, dim=-2)[..., : q.shape[-2], :]

    blocks = elements.unflatten(-1, (format.blocks(columns), format.block))
    values = (blocks * scale[..., None]).flatten(-2)[..., :columns]
    if q.global_scale is not None:
        values = values * q.global_scale
    return values.to(dtype).contiguous()
