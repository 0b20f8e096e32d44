"""Loads the C++ core, selects its instruction set, and converts arguments for it."""

import math
import os
from typing import Any, NamedTuple

# torch is imported first, so that the core shares its OpenMP runtime and thread pool.
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from ... import _core as core
from ...tensor import QuantizedTensor, is_lazy, storage

__all__ = ["core", "to_dlpack"]

FORMATS = frozenset(core.supported_formats())

Buffer = Any  # a DLPack capsule, the result of `hold`, or None


# csrc/core/api.h documents these structs.
class TensorArgument(NamedTuple):
    format: str
    matrices: int
    rows: int
    columns: int
    codes: Buffer
    scales: Buffer
    global_scale: Buffer
    range: int


class ByteColumns(NamedTuple):
    matrix: Buffer
    rows: int
    first: int


class Field(NamedTuple):
    name: str
    number: float
    text: str
    tensor: TensorArgument


class Record(NamedTuple):
    kind: str
    width: int
    fields: list[Field]


class ProgramSource(NamedTuple):
    input_widths: list[int]
    records: list[Record]
    outputs: list[int]


class PageTable(NamedTuple):
    entries: Buffer
    columns: int


class ProgramCall(NamedTuple):
    rows: int
    inputs: list[Buffer]
    outputs: list[Buffer]
    token_ids: Buffer
    positions: Buffer
    sequences: Buffer
    tables: list[PageTable]
    pools: list[Buffer]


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


def buffer(tensor: Tensor | None) -> Buffer:
    """Exports a tensor for one call. An output must be contiguous, or the core writes to a copy."""
    if tensor is None:
        return None
    return to_dlpack((tensor.clone() if is_lazy(tensor) else tensor).contiguous())


def argument(x: Tensor | QuantizedTensor, format_name: str = "", range: int = 0) -> TensorArgument:
    """Exports a stack of matrices for one call. Only prepared weights pass the other arguments."""
    if isinstance(x, QuantizedTensor):
        own = storage(x)
        format_name, shape = format_name or own.format.name, own.shape
        codes, scales = to_dlpack(own.codes.contiguous()), to_dlpack(own.scales.contiguous())
        data = codes, scales, buffer(own.global_scale)
    else:
        shape, data = x.shape, (buffer(x), None, None)
    *stack, rows, columns = shape if len(shape) > 1 else (1, *shape)
    # tuple.__new__ skips the NamedTuple's Python constructor, which is slow next to a small GEMM.
    fields = format_name, math.prod(stack), rows, columns, *data, range
    return tuple.__new__(TensorArgument, fields)
