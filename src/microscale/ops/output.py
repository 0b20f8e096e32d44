"""Writing a product's result into the caller's `out`."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..backends.interface import Operand


def refuse_out_with_gradient(out: Tensor | None) -> None:
    if out is not None:
        raise RuntimeError(
            "out= cannot carry a gradient, but an argument requires one; "
            "leave out= away, or use torch.no_grad()"
        )


def write_into(
    out: Tensor, inputs: Iterable[Operand | None], run: Callable[[Tensor], None]
) -> None:
    """Calls `run` with `out`, or with a stand-in if `out` is strided or overlaps an input."""
    overlaps = any(isinstance(tensor, Tensor) and _may_overlap(tensor, out) for tensor in inputs)
    if out.is_contiguous() and not overlaps:
        run(out)
        # Autograd may have saved `out` for another operation, and cannot see a native write.
        torch.autograd.graph.increment_version(out)
    else:
        stand_in = out.clone(memory_format=torch.contiguous_format)
        run(stand_in)
        out.copy_(stand_in)


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    # By address, since two storages can share memory, as views of one NumPy array do.
    first, second = sorted((a.untyped_storage(), b.untyped_storage()), key=lambda s: s.data_ptr())
    return second.data_ptr() < first.data_ptr() + first.nbytes()
