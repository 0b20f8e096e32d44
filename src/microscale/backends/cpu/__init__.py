"""The native backend: threaded SIMD kernels in C++."""

import torch
from torch import Tensor

from ...formats import FORMATS, Format
from ...tensor import QuantizedTensor, empty_quantized, format_of, storage, unprepared
from ..interface import Experts, Groups, Operand
from . import native
from .native import argument, buffer
from .panels import LAYOUTS, Panels, prepare
from .routing import find_route, gather_rows, sort_choices

__all__ = [
    "LAYOUTS",
    "dequantize",
    "describe",
    "find_route",
    "gather_rows",
    "matmul",
    "moe",
    "prepare",
    "quantize",
    "runs_on",
    "sort_choices",
    "supports",
]

_FORMATS = frozenset(FORMATS)


def runs_on(device: torch.device) -> bool:
    return device.type == "cpu"


def supports(format: Format) -> bool:
    return format.name in _FORMATS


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
    native.core.multiply(
        *_activations(x, activation_format),
        *_weights(w),
        buffer(groups.ends),
        buffer(groups.counts),
        buffer(bias),
        buffer(out),
        torch.get_num_threads(),
    )


def moe(
    x: Operand,
    experts: Experts,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation_format: Format | None,
    out: Tensor,
) -> None:
    native.core.moe(
        *_activations(x, activation_format),
        *_weights(experts.gate_up),
        buffer(experts.gate_up_bias),
        *_weights(experts.down),
        buffer(experts.down_bias),
        (experts.gate.name, experts.gate.alpha, experts.gate.limit),
        expert_ids.shape[1],
        buffer(expert_ids),
        buffer(expert_weights),
        buffer(out),
        torch.get_num_threads(),
    )


def _activations(x: Operand, rounding: Format | None) -> tuple[native.TensorArgument, str]:
    return argument(
        x if isinstance(x, Tensor) else unprepared(x)
    ), rounding.name if rounding else ""


def _weights(w: QuantizedTensor) -> tuple[native.TensorArgument, bool]:
    if not isinstance(layout := storage(w).layout, Panels):
        return _weights(prepare(w))
    return layout.argument(w), layout.ordinary
