"""linear, grouped_linear and masked_linear: three ways to say which rows meet which matrix."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from ..arguments import FLOAT_DTYPES, INDEX_DTYPES, check_shape
from ..backends import CPU, backend_for
from ..backends.interface import Groups, Operand
from ..formats import get_activation_format
from ..tensor import (
    QuantizedTensor,
    materialized,
    storage,
)
from . import checks
from .dispatch import (
    FLAT_LENGTH,
    flat_schema,
    flatten,
    is_routine,
    is_traced,
    needs_gradient,
    save_arguments,
    saved_arguments,
    unflatten,
)
from .gradients import product_gradient
from .output import refuse_out_with_gradient, write_into

_ONE_GROUP = Groups()
_OUT_DTYPES = (None, *FLOAT_DTYPES)
_EACH_MATRIX = "to have an entry for each matrix of w"


def linear(
    x: Tensor | QuantizedTensor,
    w: QuantizedTensor,
    bias: Tensor | None = None,
    *,
    activation_format: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x @ w.T + bias`, straight from the packed weights.

    Args:
        x: [..., K], floats or quantized.
        w: [N, K], prepared or not.
        bias: [N].
        activation_format: Rounds `x` to this format on the way in.
        out: Receives the result, [..., N].
        out_dtype: By default the dtype of `x`, or bfloat16 if `x` is quantized.
    """
    if bias is None and out is None and out_dtype in _OUT_DTYPES and is_routine(x, w):
        assert isinstance(x, Tensor)
        out = x.new_empty((*x.shape[:-1], storage(w).shape[0]), dtype=out_dtype)
        rounding = get_activation_format(activation_format)
        backend_for(CPU).matmul(x, w, _ONE_GROUP, None, rounding, out)
        return out
    checks.check_activations(x, None)
    checks.check_weights("w", w, "NK", x)
    if bias is not None:
        checks.check_companion(
            "bias", bias, FLOAT_DTYPES, storage(w).shape[:1], "for the rows of w", x
        )
    return _product(x, w, _ONE_GROUP, bias, activation_format, out, out_dtype)


def grouped_linear(
    x: Tensor | QuantizedTensor,
    w: QuantizedTensor,
    offsets: Tensor,
    *,
    activation_format: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Multiplies consecutive groups of the rows of `x` [M, K] by the matrices of `w` [G, N, K].

    `offsets` [G] holds each group's end row; groups may be empty, and need no alignment. Rows past
    the last group are zero in a fresh output, and untouched in `out`. The rest is as in `linear`.
    """
    checks.check_activations(x, "MK")
    checks.check_weights("w", w, "GNK", x)
    checks.check_companion("offsets", offsets, INDEX_DTYPES, storage(w).shape[:1], _EACH_MATRIX, x)
    return _product(x, w, Groups(ends=offsets.long()), None, activation_format, out, out_dtype)


def masked_linear(
    x: Tensor | QuantizedTensor,
    w: QuantizedTensor,
    counts: Tensor,
    *,
    activation_format: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Multiplies the first `counts[g]` rows of `x` [G, M, K] by matrix g of `w` [G, N, K].

    The other rows never reach a result. They are zero in a fresh output, and untouched in `out`.
    The rest is as in `linear`.
    """
    checks.check_activations(x, "GMK")
    checks.check_weights("w", w, "GNK", x)
    check_shape("x", x.shape, (storage(w).shape[0], *x.shape[1:]), _EACH_MATRIX)
    checks.check_companion("counts", counts, INDEX_DTYPES, storage(w).shape[:1], _EACH_MATRIX, x)
    return _product(x, w, Groups(counts=counts.long()), None, activation_format, out, out_dtype)


def _product(
    x: Operand,
    w: QuantizedTensor,
    groups: Groups,
    bias: Tensor | None,
    activation_format: str | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    checks.check_columns("w", w, x)
    get_activation_format(activation_format)
    dtype = checks.output_dtype(x, _result_shape(x, w), out, out_dtype)

    if needs_gradient(x, bias, out):
        refuse_out_with_gradient(out)
    elif not is_traced(x, w, bias, out, *groups):
        if out is None:
            return _compute(x, w, *groups, bias, activation_format, dtype)
        inputs = (x, w, bias, *groups)
        write_into(out, inputs, lambda to: _run(x, w, groups, bias, activation_format, to))
        return out

    result: Tensor = _matmul(*flatten(x), *flatten(w), *groups, bias, activation_format, dtype)
    if out is None:
        return result
    if groups.ends is not None:
        rows = torch.arange(len(result), device=result.device)
        result = result.where((rows[:, None] < groups.ends[-1:]).any(-1, keepdim=True), out)
    elif groups.counts is not None:
        rows = torch.arange(result.shape[1], device=result.device)
        result = result.where(rows[:, None] < groups.counts[:, None, None], out)
    return out.copy_(result)


def _result_shape(x: Operand, w: QuantizedTensor) -> tuple[int, ...]:
    return (*x.shape[:-1], storage(w).shape[-2])


def _compute(
    x: Operand,
    w: QuantizedTensor,
    ends: Tensor | None,
    counts: Tensor | None,
    bias: Tensor | None,
    activation_format: str | None,
    dtype: torch.dtype,
) -> Tensor:
    out = storage(w).codes.new_empty(_result_shape(x, w), dtype=dtype)
    if ends is not None or counts is not None:
        out.zero_()
    _run(x, w, Groups(ends, counts), bias, activation_format, out)
    return out


def _run(
    x: Operand,
    w: QuantizedTensor,
    groups: Groups,
    bias: Tensor | None,
    activation_format: str | None,
    out: Tensor,
) -> None:
    groups, bias = Groups(*map(materialized, groups)), materialized(bias)
    if groups.counts is not None:
        checks.check_range("counts", groups.counts, 0, x.shape[1], "the capacity of a group")
    if groups.ends is not None and groups.ends.is_cpu:
        checks.check_range("offsets", groups.ends, 0, x.shape[0], "the rows of x")
        for before, after in itertools.pairwise(groups.ends.tolist()):
            if after < before:
                raise ValueError(f"offsets must not decrease, but {after} follows {before}")
    rounding = get_activation_format(activation_format)
    backend_for(out.device).matmul(x, w, groups, bias, rounding, out)


@torch.library.custom_op(
    "microscale::multiply",
    mutates_args=(),
    schema=f"({flat_schema('x')}, {flat_schema('w')}, Tensor? ends, Tensor? counts, Tensor? bias, "
    "str? activation_format, ScalarType dtype) -> Tensor",
)
def _matmul(*arguments: Any) -> Tensor:
    return _compute(*unflatten(arguments, 2))


@_matmul.register_fake
def _multiply_shape(*arguments: Any) -> Tensor:
    x, w, *_, dtype = unflatten(arguments, 2)
    return torch.empty(_result_shape(x, w), dtype=dtype, device=x.device)


@torch.library.custom_op(
    "microscale::multiply_backward",
    mutates_args=(),
    schema=f"({flat_schema('w')}, Tensor? ends, Tensor? counts, Tensor gradient) -> Tensor",
)
def _multiply_backward(*arguments: Any) -> Tensor:
    w, ends, counts, gradient = unflatten(arguments, 1)
    return product_gradient(gradient, w, Groups(ends, counts))


@_multiply_backward.register_fake
def _multiply_backward_shape(*arguments: Any) -> Tensor:
    w, *_, gradient = unflatten(arguments, 1)
    return torch.empty(*gradient.shape[:-1], w.shape[-1], dtype=torch.float32, device=w.device)


_BIAS = 2 * FLAT_LENGTH + 2  # its place among the operator's arguments


def _save_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # The weights are frozen, so the backward pass has no use for x.
    save_arguments(ctx, inputs[FLAT_LENGTH:_BIAS], output)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if ctx.needs_input_grad[0]:
        gradients[0] = _multiply_backward(*saved_arguments(ctx), gradient)
    if ctx.needs_input_grad[_BIAS]:
        rows = gradient.reshape(math.prod(gradient.shape[:-1]), gradient.shape[-1])
        gradients[_BIAS] = rows.sum(0, dtype=torch.float32)
    return tuple(gradients)


_matmul.register_autograd(_backward, setup_context=_save_weights)
