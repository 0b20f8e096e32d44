"""The native backend: threaded SIMD kernels in C++."""

import warnings

import numpy as np
import torch
from torch import Tensor

from ...formats import Format
from ...tensor import QuantizedTensor, empty_quantized, format_of, storage, unprepared
from ..interface import Experts, Groups, Operand
from ..primitives import Primitives
from . import native, program
from .native import ByteColumns, TensorArgument, argument, buffer, to_dlpack
from .panels import LAYOUTS, Panels, is_prepared, prepare

__all__ = ["LAYOUTS", "prepare"]


def runs_on(device: torch.device) -> bool:
    return device.type == "cpu"


def supports(format: Format) -> bool:
    return format.name in native.FORMATS


def describe(device: torch.device) -> str:
    threads = torch.get_num_threads()
    return f"cpu {native.current_isa()}, {threads} thread{'' if threads == 1 else 's'}"


def quantize(x: Tensor, format: Format, rule: str) -> QuantizedTensor:
    q = empty_quantized(format, x)
    if padding := format.padded(x.shape[-1]) - x.shape[-1]:
        x = torch.nn.functional.pad(x, (0, padding))
    native.core.quantize(buffer(x), rule, argument(q), torch.get_num_threads())
    return q


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    *leading, columns = q.shape
    out = storage(q).codes.new_empty(*leading, format_of(q).padded(columns), dtype=dtype)
    native.core.dequantize(argument(unprepared(q)), buffer(out), torch.get_num_threads())
    return out if out.shape[-1] == columns else out[..., :columns].contiguous()


def matmul(
    x: Operand,
    w: QuantizedTensor,
    groups: Groups,
    bias: Tensor | None,
    activation_format: Format | None,
    out: Tensor,
) -> None:
    format = activation_format.name if activation_format else ""
    buffers = buffer(groups.ends), buffer(groups.counts), buffer(bias), to_dlpack(out)
    native.core.matmul(_activations(x), format, _weights(w), *buffers, torch.get_num_threads())


def moe(
    x: Operand,
    experts: Experts,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation_format: Format | None,
    out: Tensor,
) -> None:
    weights = _weights(experts.gate_up), _weights(experts.down)
    biases = buffer(experts.gate_up_bias), buffer(experts.down_bias)
    layer = Experts._make((*weights, *biases, experts.gate.formula))
    format, top_k = activation_format.name if activation_format else "", expert_ids.shape[1]
    buffers = buffer(expert_ids), buffer(expert_weights), to_dlpack(out)
    native.core.moe(_activations(x), format, layer, top_k, *buffers, torch.get_num_threads())


# A dispatch starts from a cold cache, where NumPy allocates and slices faster than PyTorch.
def find_route(ids: Tensor, first_experts: Tensor) -> tuple[Tensor, list[int]]:
    (tokens, top_k), ranks = ids.shape, first_experts.shape[0] - 1
    order, counts = np.empty(tokens * min(top_k, ranks), np.int64), np.empty(ranks, np.int64)
    outputs = order.__dlpack__(), counts.__dlpack__()
    native.core.find_route(buffer(ids.long()), top_k, to_dlpack(first_experts), *outputs)
    sent = counts.tolist()
    return torch.from_numpy(order[: sum(sent)]), sent


def gather_rows(source: Tensor, span: slice, source_rows: Tensor, out: Tensor, first: int) -> None:
    nbytes, threads = span.stop - span.start, torch.get_num_threads()
    source_columns = ByteColumns(buffer(source), source.shape[0], span.start)
    out_columns = ByteColumns(to_dlpack(out), out.shape[0], first)
    native.core.gather_rows(source_columns, buffer(source_rows), out_columns, nbytes, threads)


def sort_choices(rows: Tensor, span: slice, experts: range) -> tuple[Tensor, ...]:
    count, top_k = rows.shape[0], (span.stop - span.start) // torch.int32.itemsize
    shapes = count * top_k, (count, top_k), len(experts), len(experts)
    source_rows, *others = outputs = [np.empty(shape, np.int64) for shape in shapes]
    ids = ByteColumns(buffer(rows), count, span.start)
    native.core.sort_choices(ids, top_k, experts.start, *map(np.ndarray.__dlpack__, outputs))
    return tuple(map(torch.from_numpy, (source_rows[: others[-1][-1] if experts else 0], *others)))


PRIMITIVES: Primitives = program
FITS_CUDA_GRAPHS = False


def _activations(x: Operand) -> TensorArgument:
    return argument(x if isinstance(x, Tensor) else unprepared(x))


def _weights(w: QuantizedTensor) -> TensorArgument:
    if not is_prepared(w):
        if isinstance(storage(w).layout, Panels):
            warnings.warn(
                "these MXFP6 weights are in an earlier layout, which each call converts; pass them "
                "through mx.prepare, or export the program again",
                stacklevel=1,
            )
        w = prepare(w)
    return storage(w).layout.argument(w)  # type: ignore[union-attr]
