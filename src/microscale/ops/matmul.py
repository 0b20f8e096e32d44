"""The dense, grouped and masked matmuls (GEMMs) over packed weights."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..arguments import FLOAT_DTYPES, INDEX_DTYPES, check_shape
from ..backends import CPU, backend_for, chosen_backend
from ..backends.interface import Groups, Operand
from ..formats import Format, get_activation_format
from ..tensor import QuantizedTensor, materialized, storage
from ..torch_private import has_forward_gradients, is_recording
from . import checks
from .custom_ops import (
    FLAT_LENGTH,
    flat_schema,
    flatten,
    is_traced,
    needs_gradient,
    save_arguments,
    saved_arguments,
    unflatten,
)
from .gradients import matmul_gradient
from .output import refuse_out_with_gradient, write_into

_ONE_GROUP = Groups()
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
    """Returns `x @ w.T + bias`, [..., N], computed straight from the packed weights.

    Args:
        x: [..., K], floats or quantized.
        w: [N, K], prepared or not.
        bias: [N].
        activation_format: Rounds `x` to this format before the matmul.
        out: Receives the result, [..., N].
        out_dtype: By default the dtype of `x`, or bfloat16 if `x` is quantized.
    """
    if out is None and not is_compiling() and type(w) is QuantizedTensor:
        own, is_usual = storage(w), not (chosen_backend() or is_recording())
        shortcut = getattr(own.layout, "try_linear", None)
        if shortcut and is_usual and not has_forward_gradients():
            result: Tensor | None = shortcut(x, own, bias, activation_format, out_dtype)
            if result is not None:
                return result
    *leading, columns = checks.check_activations(x, None)
    rows, _ = checks.check_weights("w", w, "NK", x, columns)
    if bias is not None:
        checks.check_beside(x, "bias", bias, FLOAT_DTYPES, (rows,), "for the rows of w")
    return _call(x, w, _ONE_GROUP, bias, activation_format, (*leading, rows), out, out_dtype)


def grouped_linear(
    x: Tensor | QuantizedTensor,
    w: QuantizedTensor,
    offsets: Tensor,
    *,
    activation_format: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """A grouped GEMM: multiplies each group of rows of `x` [M, K] by its matrix in `w` [G, N, K].

    It returns [M, N]. `offsets` [G] holds each group's end row; groups may be empty, and need no
    alignment. Rows past the last group are zero in a fresh output, and untouched in `out`. The
    other arguments are as in `linear`.
    """
    tokens, columns = checks.check_activations(x, "MK")
    count, rows, _ = checks.check_weights("w", w, "GNK", x, columns)
    checks.check_beside(x, "offsets", offsets, INDEX_DTYPES, (count,), _EACH_MATRIX)
    groups = Groups(ends=offsets.long())
    return _call(x, w, groups, None, activation_format, (tokens, rows), out, out_dtype)


def masked_linear(
    x: Tensor | QuantizedTensor,
    w: QuantizedTensor,
    counts: Tensor,
    *,
    activation_format: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """A masked GEMM: multiplies `x[g, :counts[g]]` by `w[g].T`, for `x` [G, M, K], `w` [G, N, K].

    It returns [G, M, N]. The other rows are never read; they are zero in a fresh output, and
    untouched in `out`. The other arguments are as in `linear`.
    """
    _, capacity, columns = checks.check_activations(x, "GMK")
    count, rows, _ = checks.check_weights("w", w, "GNK", x, columns)
    check_shape("x", x.shape, (count, capacity, columns), _EACH_MATRIX)
    checks.check_beside(x, "counts", counts, INDEX_DTYPES, (count,), _EACH_MATRIX)
    groups = Groups(counts=counts.long())
    return _call(x, w, groups, None, activation_format, (count, capacity, rows), out, out_dtype)


def _call(
    x: Operand,
    w: QuantizedTensor,
    groups: Groups,
    bias: Tensor | None,
    activation_format: str | None,
    shape: tuple[int, ...],
    out: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    """Runs the backend directly, unless autograd or a tracer needs to see an operator."""
    format = get_activation_format(activation_format)
    dtype = checks.output_dtype(x, shape, out, out_dtype)
    if needs_gradient(x, bias, out):
        refuse_out_with_gradient(out)
    elif not is_traced(x, w, bias, out, *groups):
        if out is None:
            return _run(x, w, groups, bias, format, _new_output(w, groups, shape, dtype))
        write_into(out, (x, w, bias, *groups), lambda to: _run(x, w, groups, bias, format, to))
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


def _new_output(w: QuantizedTensor, groups: Groups, shape: Any, dtype: torch.dtype) -> Tensor:
    """Allocates the output, zeroed if grouped, since rows outside every group are never written."""
    out = storage(w).codes.new_empty(*shape, dtype=dtype)  # `*shape` parses faster than a tuple.
    return out if groups.ends is None and groups.counts is None else out.zero_()


def _run(
    x: Operand,
    w: QuantizedTensor,
    groups: Groups,
    bias: Tensor | None,
    activation_format: Format | None,
    out: Tensor,
) -> Tensor:
    if groups.counts is not None:
        groups = Groups(counts=(counts := materialized(groups.counts)))
        checks.check_range("counts", counts, 0, x.shape[1], "the capacity of a group")
    if groups.ends is not None:
        groups = Groups(ends=(ends := materialized(groups.ends)))
        checks.check_range("offsets", ends, 0, x.shape[0], "the rows of x")
        for before, after in itertools.pairwise(ends.tolist() if ends.is_cpu else ()):
            if after < before:
                raise ValueError(f"offsets must not decrease, but {after} follows {before}")
    backend = backend_for(CPU if out.is_cpu else out.device, x, w, activation_format)
    backend.matmul(
        x, w, groups, bias if bias is None else materialized(bias), activation_format, out
    )
    return out


# Exported programs store the operators' names, so these must not change.
@torch.library.custom_op(
    "microscale::multiply",
    mutates_args=(),
    schema=f"({flat_schema('x')}, {flat_schema('w')}, Tensor? ends, Tensor? counts, Tensor? bias, "
    "str? activation_format, ScalarType dtype) -> Tensor",
)
def _matmul(*arguments: Any) -> Tensor:
    x, w, ends, counts, bias, activation_format, dtype = unflatten(arguments, 2)
    out = _new_output(w, groups := Groups(ends, counts), _result_shape(x, w), dtype)
    return _run(x, w, groups, bias, get_activation_format(activation_format), out)


@_matmul.register_fake
def _matmul_shape(*arguments: Any) -> Tensor:
    x, w, *_, dtype = unflatten(arguments, 2)
    return torch.empty(_result_shape(x, w), dtype=dtype, device=x.device)


@torch.library.custom_op(
    "microscale::multiply_backward",
    mutates_args=(),
    schema=f"({flat_schema('w')}, Tensor? ends, Tensor? counts, Tensor gradient) -> Tensor",
)
def _matmul_backward(*arguments: Any) -> Tensor:
    w, ends, counts, gradient = unflatten(arguments, 1)
    return matmul_gradient(gradient, w, Groups(ends, counts))


@_matmul_backward.register_fake
def _matmul_backward_shape(*arguments: Any) -> Tensor:
    w, *_, gradient = unflatten(arguments, 1)
    return torch.empty(*gradient.shape[:-1], w.shape[-1], dtype=torch.float32, device=w.device)


_BIAS = 2 * FLAT_LENGTH + 2  # This is the bias's index among the operator's arguments.


def _save_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # The weights are frozen, so the backward pass has no use for x.
    save_arguments(ctx, inputs[FLAT_LENGTH:_BIAS], output)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if ctx.needs_input_grad[0]:
        gradients[0] = _matmul_backward(*saved_arguments(ctx), gradient)
    if ctx.needs_input_grad[_BIAS]:
        rows = gradient.reshape(math.prod(gradient.shape[:-1]), gradient.shape[-1])
        gradients[_BIAS] = rows.sum(0, dtype=torch.float32)
    return tuple(gradients)


_matmul.register_autograd(_backward, setup_context=_save_weights)
