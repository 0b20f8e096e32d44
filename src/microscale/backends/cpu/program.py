"""The engine's primitives on the native core, which runs a whole list of them in one call."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...arguments import FLOAT_DTYPES
from ...numerics.gates import Gate
from ...tensor import QuantizedTensor, is_lazy, storage
from .. import primitives as p
from . import native
from .native import Field, PageTable, ProgramCall, ProgramSource, Record, TensorArgument, buffer
from .panels import is_prepared

_NO_TENSOR = TensorArgument("", 0, 0, 0, None, None, None, 0)
_MAX_TAPS, _CACHE_BLOCK, _LANES = 8, 32, 16  # As in csrc/core/kernels.h.
_THIN, _VOCABULARY = 512, 30_000


def supports(operation: p.Operation) -> bool:
    match operation:
        case p.Call():
            return False
        case p.Linear(weight=Tensor()) if not _suits_float_kernel(operation):
            return False
        case p.CausalConv() if operation.weight.shape[1] > _MAX_TAPS:
            return False
        case p.Moe() | p.Linear() if operation.activation_format not in (None, *native.FORMATS):
            return False
    return all(map(_can_read, operation))


def _suits_float_kernel(op: Any) -> bool:
    """Leaves only large projections to PyTorch, whose prefill can use bfloat16 matrix units.

    A router, an adapter or a stack of heads would cost more to hand over than to run. The LM head
    sees few rows. And for an input of another dtype, PyTorch would convert the weight at each call.
    """
    shape, converts = op.weight.shape, op.input_dtype != op.weight.dtype
    is_projection = len(shape) == 2 and min(shape) > _THIN and shape[0] < _VOCABULARY
    return op.activation_format is None and (converts or not is_projection)


def _can_read(field: Any) -> bool:
    """Whether the core can read a field where it lies, and so sees later changes to a weight."""
    if isinstance(field, QuantizedTensor):
        return is_prepared(field)
    if isinstance(field, Tensor):
        is_plain = field.is_cpu and field.is_contiguous() and not is_lazy(field)
        return is_plain and field.dtype in (*FLOAT_DTYPES, torch.int64)
    return not isinstance(field, torch.dtype) or field in FLOAT_DTYPES


def pool_entry(op: p.Stateful) -> tuple[tuple[int, ...], torch.dtype]:
    """csrc/core/kernels.h gives the layouts."""
    if isinstance(op, p.CausalConv):
        return (op.weight.shape[1] - 1, op.x.width), torch.float32
    if isinstance(op, p.GatedDelta):
        strips, depth = -(-op.v.width // op.a.width // _LANES), -(-op.key_dim // _LANES) * _LANES
        return (op.a.width, strips, depth, _LANES), torch.float32
    widths = [op.head_dim] if op.is_latent else [op.head_dim, op.value_dim]
    if op.cache_format:
        blocks = sum(-(-width // _CACHE_BLOCK) for width in widths)
        return (op.kv_heads, p.PAGE * blocks * (_CACHE_BLOCK + 1)), torch.uint8
    vectors = sum(-(-width // _LANES) for width in widths)
    return (op.kv_heads, p.PAGE * vectors * _LANES), op.cache_dtype


def compile(
    instructions: Sequence[p.Instruction], inputs: Sequence[p.Value], outputs: Sequence[p.Value]
) -> p.Segment:
    # Values, pools and tables are renumbered, so that a call passes only those that it uses.
    numbers = {value: n for n, value in enumerate([*inputs, *(made for made, _ in instructions)])}
    stateful = [op for _, op in instructions if isinstance(op, p.Stateful)]
    pools, tables = sorted({op.pool for op in stateful}), sorted({op.table for op in stateful})
    records = []
    for made, op in instructions:
        if isinstance(op, p.Stateful):
            op = op._replace(pool=pools.index(op.pool), table=tables.index(op.table))
        records.append(Record(type(op).__name__, made.width, list(_fields(op, numbers))))
    widths = [value.width for value in inputs]
    program = native.core.compile(ProgramSource(widths, records, [numbers[v] for v in outputs]))
    embeds = any(isinstance(op, p.Embed) for _, op in instructions)

    def segment(step: p.Step, given: Sequence[Tensor]) -> list[Tensor]:
        first = given[0] if given else step.token_ids
        rows = first.shape[0]
        results = [first.new_empty(rows, value.width, dtype=torch.float32) for value in outputs]
        call = ProgramCall(
            rows,
            list(map(buffer, given)),
            list(map(native.to_dlpack, results)),
            buffer(step.token_ids) if embeds else None,
            buffer(step.positions) if pools else None,
            buffer(step.sequences) if pools else None,
            [PageTable(buffer(step.tables[i]), step.tables[i].shape[1]) for i in tables],
            [native.to_dlpack(step.pools[i]) for i in pools],
        )
        program.run(call, torch.get_num_threads())
        return results

    return segment


def _fields(record: Any, numbers: dict[p.Value, int]) -> Iterator[Field]:
    for name, field in zip(record._fields, record, strict=True):
        if isinstance(field, Gate):
            yield from _fields(field.formula, numbers)
        elif isinstance(field, Tensor | QuantizedTensor):
            yield Field(name, 0.0, "", _held(field))
        elif isinstance(field, str | torch.dtype):
            yield Field(name, 0.0, str(field), _NO_TENSOR)
        elif field is not None:
            number = numbers[field] if isinstance(field, p.Value) else field
            yield Field(name, float(number), "", _NO_TENSOR)


def _held(weight: Any) -> TensorArgument:
    """Exports a weight for any number of calls."""
    if isinstance(weight, Tensor):
        exported = native.argument(torch.atleast_1d(weight.detach()))
    else:
        layout: Any = storage(weight).layout
        exported = layout.argument(weight)
    parts = exported.codes, exported.scales, exported.global_scale
    codes, scales, global_scale = (part and native.core.hold(part) for part in parts)
    return exported._replace(codes=codes, scales=scales, global_scale=global_scale)
