"""quantize, dequantize and prepare."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..arguments import FLOAT_DTYPES, check_dtype, check_tensor
from ..backends import backend_for
from ..formats import FORMATS, get_format
from ..tensor import (
    QuantizedTensor,
    check_axes,
    empty_quantized,
    format_of,
    from_storage,
    storage,
    take_rows,
)
from .checks import check_quantized, check_range
from .custom_ops import flat_schema, flatten, is_traced, unflatten


def quantize(x: Tensor, format: str, scale_rule: str | None = None) -> QuantizedTensor:
    """Returns `x` [..., K] as a QuantizedTensor of that shape, in blocks along its last axis.

    No gradient flows through `quantize`. To keep one, pass `activation_format=` to a matmul.

    Args:
        x: float32, bfloat16 or float16, with any strides.
        format: A name such as "mxfp4".
        scale_rule: How each block's scale is chosen; None takes the format's default.
    """
    record = get_format(format)
    rule = record.check_rule(scale_rule)
    check_tensor("x", x, FLOAT_DTYPES)
    check_axes("x", x.shape, record)
    if is_traced(x):
        codes, scales, global_scale = _quantize(x.detach(), record.name, rule)
        global_scale = global_scale if record.has_global_scale else None
        q = from_storage(record, x.shape, codes, scales, global_scale)
    else:
        q = backend_for(x.device, record).quantize(x.detach(), record, rule)
    if x.requires_grad and torch.is_grad_enabled():
        return from_storage(*storage(q)._replace(lost_gradient=True))
    return q


def amax_of(tensors: Iterable[Tensor]) -> Tensor:
    """Returns the largest magnitude in any of the tensors, holding one at a time."""

    def largest(x: Tensor) -> Tensor:
        x = x.detach()
        return torch.maximum(x.amax(), -x.amin()) if x.numel() else x.new_zeros(())

    first, *others = map(largest, tensors)
    return torch.stack([first, *(other.to(first.device) for other in others)]).amax()


def quantize_with_amax(
    x: Tensor, format: str, scale_rule: str | None, amax: Tensor | None
) -> QuantizedTensor:
    """Quantizes a matrix with the NVFP4 global scale that `amax` implies, or else its own."""
    if amax is None:
        return quantize(x, format, scale_rule)
    # Kernels derive the global scale from their input, so a temporary row of `amax` is appended.
    row = amax.to(x.device).expand(1, x.shape[1])
    q = quantize(torch.cat([x, row]), format, scale_rule)
    return from_storage(format_of(q), x.shape, q.codes[:-1], q.scales[:-1], q.global_scale)


def dequantize(q: QuantizedTensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns the values of `q`, in its shape, as float32, bfloat16 or float16."""
    check_quantized("q", q)
    check_dtype("dtype", dtype, FLOAT_DTYPES)
    return decode(q, None, dtype)


def prepare(q: QuantizedTensor) -> QuantizedTensor:
    """Returns weights [..., N, K] with the same values, laid out for their device's GEMM kernels.

    A matmul repeats this work on every call if its weights are not prepared.
    """
    check_quantized("q", q)
    if len(q.shape) < 2:
        raise ValueError(f"q has shape {list(q.shape)}, but must be [..., N, K] to be prepared")
    return q if is_traced(q) else backend_for(q.device, q).prepare(q)


def decode(q: QuantizedTensor, rows: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Dequantizes all of `q`, or only the int64 `rows` of it, as an embedding does."""
    if is_traced(q, rows):
        values: Tensor = _dequantize(*flatten(q), rows, dtype)
        return values
    return _decode(q, rows, dtype)


def _decode(q: QuantizedTensor, rows: Tensor | None, dtype: torch.dtype) -> Tensor:
    if rows is not None:
        check_range("the index", rows, 0, math.prod(q.shape[:-1]) - 1, "the rows of the table")
        q = take_rows(q, rows)
    return backend_for(q.device, q).dequantize(q, dtype)


def _parts(q: QuantizedTensor) -> tuple[Tensor, Tensor, Tensor]:
    absent = q.codes.new_empty(0, dtype=torch.float32)  # An operator cannot return None.
    return q.codes, q.scales, absent if q.global_scale is None else q.global_scale


@torch.library.custom_op("microscale::quantize", mutates_args=())
def _quantize(x: Tensor, format: str, rule: str) -> tuple[Tensor, Tensor, Tensor]:
    return _parts(backend_for(x.device, FORMATS[format]).quantize(x, FORMATS[format], rule))


@_quantize.register_fake
def _quantize_shapes(x: Tensor, format: str, rule: str) -> tuple[Tensor, Tensor, Tensor]:
    return _parts(empty_quantized(FORMATS[format], x))


@torch.library.custom_op(
    "microscale::dequantize",
    mutates_args=(),
    schema=f"({flat_schema('q')}, Tensor? rows, ScalarType dtype) -> Tensor",
)
def _dequantize(*arguments: Any) -> Tensor:
    return _decode(*unflatten(arguments, 1))


@_dequantize.register_fake
def _dequantize_shape(*arguments: Any) -> Tensor:
    q, rows, dtype = unflatten(arguments, 1)
    shape = storage(q).shape if rows is None else (*rows.shape, storage(q).shape[-1])
    return torch.empty(shape, dtype=dtype, device=q.device)
