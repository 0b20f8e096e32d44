"""The door to the C++ core: the choice of instruction set, and arguments in the form it takes."""

import math
import os
from collections.abc import Sequence
from typing import Any

# torch comes first, so that the core finds its OpenMP runtime loaded and shares its threads.
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from ... import _core as core
from ...tensor import (
    QuantizedTensor,
    format_of,
    materialized,
    storage,
)

__all__ = ["argument", "buffer", "core", "current_isa", "dimensions", "held", "select_isa"]

TensorArgument = tuple[str, tuple[int, int, int], Any, Any, Any]

_isa = ""


def select_isa(name: str) -> None:
    global _isa
    available = core.available_isas()
    if name not in available:
        raise ValueError(
            f"MICROSCALE_ISA is {name!r}, but this processor runs only {', '.join(available)}"
        )
    core.select_isa(name)
    _isa = name


def current_isa() -> str:
    return _isa


select_isa(os.environ.get("MICROSCALE_ISA", "").lower() or core.available_isas()[-1])

# A forked child has none of OpenMP's threads, so PyTorch's operations between ours would hang.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def buffer(tensor: Tensor | None) -> Any:
    """Outputs must be contiguous already, or the core would write into a copy."""
    if tensor is None:
        return None
    return to_dlpack(materialized(tensor).contiguous())


def held(tensor: Tensor | None) -> Any:
    """As `buffer`, for any number of calls."""
    return None if tensor is None else core.hold(buffer(tensor.detach()))


def dimensions(shape: Sequence[int]) -> tuple[int, int, int]:
    """Matrices, rows and columns."""
    *stack, rows, columns = 1, *shape
    return math.prod(stack), rows, columns


def argument(x: Tensor | QuantizedTensor, format_name: str | None = None) -> TensorArgument:
    if not isinstance(x, QuantizedTensor):
        return "", dimensions(x.shape), buffer(x), None, None
    return (
        format_name or format_of(x).name,
        dimensions(storage(x).shape),
        to_dlpack(storage(x).codes.contiguous()),
        buffer(storage(x).scales),
        buffer(storage(x).global_scale),
    )
