"""Writes a matmul's result into the caller's `out`."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..backends.interface import Operand
from ..tensor import (
    is_lazy,
    storage,
)
from ..torch_private import is_zero_tensor


def refuse_out_with_gradient(out: Tensor | None) -> None:
    if out is not None:
        raise RuntimeError(
            "out= cannot carry a gradient, but an argument requires one; "
            "call it without out=, or use torch.no_grad()"
        )


def write_into(
    out: Tensor, inputs: Iterable[Operand | None], run: Callable[[Tensor], object]
) -> None:
    """Calls `run(out)`, via a temporary if `out` is strided, `is_lazy` or overlaps an input."""
    if out.is_contiguous() and not is_lazy(out) and not _may_overlap(out, inputs):
        run(out)
        # Autograd may have saved `out` for another operation, and cannot see a native write.
        torch.autograd.graph.increment_version(out)
    else:
        temporary = out.clone(memory_format=torch.contiguous_format)
        run(temporary)
        out.copy_(temporary)


def _may_overlap(out: Tensor, inputs: Iterable[Operand | None]) -> bool:
    # Addresses are compared, since two storages can share memory, as views of a NumPy array do.
    first, end = _span(out)
    spans = (_span(part) for operand in inputs for part in _parts(operand) if part is not None)
    return any(start < end and first < stop for start, stop in spans)


def _parts(operand: Operand | None) -> tuple[Tensor | None, ...]:
    if operand is None or isinstance(operand, Tensor):
        return (operand,)
    return storage(operand).codes, storage(operand).scales, storage(operand).global_scale


def _span(tensor: Tensor) -> tuple[int, int]:
    if is_zero_tensor(tensor):
        return 0, 0
    memory = tensor.untyped_storage()
    return memory.data_ptr(), memory.data_ptr() + memory.nbytes()
