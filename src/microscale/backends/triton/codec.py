"""Launches quantize and dequantize. NVFP4 takes an extra pass first, for its global scales."""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from ...formats import Format
from ...numerics.scales import largest_in_matrix
from ...tensor import QuantizedTensor, empty_quantized, format_of, materialized, unprepared
from . import runtime
from .kernels.codec import (
    dequantize_kernel,
    global_scale_kernel,
    matrix_amax_kernel,
    quantize_kernel,
)

_TILE_ELEMENTS = 4096
_SCALES_WIDTH = 128


def _shape_to_launch(format: Format, shape: torch.Size) -> torch.Size:
    """Gives each whole block a row of its own. One kernel then serves every K, and divides less."""
    if format.block_rows > 1 or shape[-1] % format.block:
        return shape
    return torch.Size([*shape[:-2], math.prod(shape[-2:]) // format.block, format.block])


def _launch_config(
    format: Format, shape: torch.Size, device: torch.device
) -> tuple[tuple[int], tuple[int, int], dict[str, Any]]:
    """Returns the grid, (rows in the tensor, rows in one matrix), and the launch options."""
    total_rows, height = math.prod(shape[:-1]), shape[-2] if len(shape) > 1 else 1
    if format.block_rows == 1:
        count = _TILE_ELEMENTS // format.block
        programs = triton.cdiv(total_rows * format.blocks(shape[-1]), count)
    else:
        count, programs = format.block_rows, math.prod(format.scales_shape(shape))
    options = {"COLUMNS": shape[-1], "FORMAT": format, "COUNT": count}
    # A fused multiply-add rounds differently from the reference, which would change the codes.
    options["enable_fp_fusion"] = False
    # A thread takes 32 elements, or half as many where short blocks need masks and their registers.
    options["num_warps"] = 16 if format.block_rows > 1 else 8 if shape[-1] % format.block else 4
    if runtime.target_of(device).capability:
        options["maxnreg"] = 128  # Without this, ptxas spills in order to save a few registers.
    return (programs,), (total_rows, height), options


def quantize(x: Tensor, format: Format, rule: str) -> QuantizedTensor:
    q = empty_quantized(format, x)
    shape = _shape_to_launch(format, x.shape) if x.is_contiguous() else x.shape
    grid, rows, options = _launch_config(format, shape, x.device)
    flat = materialized(x).reshape(rows[0], shape[-1])
    options["PARTS"] = min(format.block // 8, 4) if format.block_rows == 1 else 2
    if rule == "search":  # The search keeps several candidate scales in registers.
        options["num_warps"] = 16
    elif "maxnreg" in options and shape[-1] % format.block == 0:
        options["maxnreg"] = 64  # Whole blocks need no more, and twice the threads hide the loads.
    matrix_tiles = None
    if q.global_scale is not None:
        blocks, matrices = rows[1] * format.blocks(shape[-1]), q.global_scale.numel()
        if matrices == 1 or blocks % options["COUNT"] == 0:
            matrix_tiles = triton.cdiv(blocks, options["COUNT"])
        amax = torch.zeros_like(q.global_scale, dtype=torch.int32)
        runtime.launch(
            matrix_amax_kernel, grid, flat, amax, *rows, *flat.stride(), matrix_tiles, **options
        )
        runtime.launch(
            global_scale_kernel,
            (triton.cdiv(matrices, _SCALES_WIDTH),),
            *(amax, q.global_scale, matrices),
            LARGEST=largest_in_matrix(format.element, rule),
            WIDTH=_SCALES_WIDTH,
        )
    arguments = flat, q.codes, q.scales, q.global_scale, *rows, *flat.stride(), matrix_tiles
    runtime.launch(quantize_kernel, grid, *arguments, RULE=rule, **options)
    return q


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    q, format = unprepared(q), format_of(q)
    out = q.codes.new_empty(q.shape, dtype=dtype)
    grid, rows, options = _launch_config(format, _shape_to_launch(format, q.shape), q.device)
    if "maxnreg" in options and format.block_rows > 1 and q.shape[-1] % format.block == 0:
        options["maxnreg"] = 64  # Two of these large programs then share an SM.
    global_scales = None if q.global_scale is None else q.global_scale.contiguous()
    rows_per_scale = 1 if global_scales is None else rows[0] // max(global_scales.numel(), 1)
    parts = (q.codes.contiguous(), q.scales.contiguous(), global_scales)
    runtime.launch(dequantize_kernel, grid, *parts, out, *rows, rows_per_scale, **options)
    return out
