"""The engine's primitives in Triton. A segment reads nothing back, so a CUDA graph can hold it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...arguments import FLOAT_DTYPES
from ...formats import get_activation_format
from ...tensor import QuantizedTensor, format_of, is_lazy, take_rows
from .. import primitives as p
from . import attention, heuristics, rowwise
from .codec import dequantize
from .fusion import AddNorm, Fused, FusedAttention, Heads, fuse, read_dtypes
from .kernels.views import View
from .values import Held, elementwise


def supports(operation: p.Operation) -> bool:
    if isinstance(operation, p.Call | p.CausalConv | p.GatedDelta):
        return False
    format = get_activation_format(getattr(operation, "activation_format", None))
    has_format = format is None or heuristics.supports(format)
    return has_format and all(map(_can_read, operation)) and _fits(operation)


def _can_read(field: Any) -> bool:
    if isinstance(field, QuantizedTensor):
        return heuristics.supports(format_of(field))
    if isinstance(field, Tensor):
        is_plain = field.is_contiguous() and not is_lazy(field)
        return is_plain and field.dtype in (*FLOAT_DTYPES, torch.int64)
    return not isinstance(field, torch.dtype) or field in FLOAT_DTYPES


def _fits(op: p.Operation) -> bool:
    """Whether a kernel takes these sizes. Kernels trust them, so PyTorch gets any that disagree."""

    def has(weight: Tensor | None, *counts: int) -> bool:
        return weight is None or weight.numel() in counts

    match op:
        case p.RmsNorm():
            is_even = op.x.width % op.size == 0
            return is_even and op.size <= rowwise.MAX_NORM_SIZE and has(op.weight, op.size)
        case p.Linear():
            *groups, n, k = op.weight.shape
            count = math.prod(groups)
            is_packed = isinstance(op.weight, QuantizedTensor)
            is_shaped = not groups if is_packed else not op.activation_format
            return is_shaped and n > 0 and op.x.width == count * k and has(op.bias, count * n)
        case p.Columns():
            return 0 <= op.start < op.start + op.length <= op.x.width // op.groups
        case p.Add():
            return op.x.width == op.y.width
        case p.Activate():
            return bool(op.up) == op.gate.is_gated and (op.up or op.x).width == op.x.width
        case p.Scale():
            return has(op.weight, 1, op.x.width)
        case p.SigmoidGate():
            return op.logits.width in (1, op.x.width)
        case p.Rope():
            is_even = op.x.width % op.head_dim == op.cos_sin.width % 2 == 0
            return is_even and op.start + op.cos_sin.width <= op.head_dim
        case p.Route():
            count = op.logits.width
            is_even = count % op.groups == 0 and (op.groups == 1 or count >= 2 * op.groups)
            has_each = has(op.bias, count) and has(op.expert_scales, count)
            return is_even and has_each and 0 < op.top_k <= count <= rowwise.MAX_EXPERTS
        case p.Moe():
            count, hidden, inner = op.down.shape
            rows = inner * (1 + op.gate.is_gated)
            has_each = has(op.gate_up_bias, count * rows) and has(op.down_bias, count * hidden)
            return has_each and op.x.width == hidden and op.gate_up.shape == (count, rows, hidden)
        case p.Attention():
            parts = (op.k, op.head_dim), (op.v, op.value_dim)
            return (
                op.cache_format is None
                and op.head_dim * op.cache_dtype.itemsize <= attention.MAX_KEY_BYTES
                and op.value_dim * op.cache_dtype.itemsize <= attention.MAX_VALUE_BYTES
                and op.q.width % (op.kv_heads * op.head_dim) == 0
                and all(x is None or x.width == op.kv_heads * width for x, width in parts)
                and not (op.is_latent and op.value_dim > op.head_dim)
                and has(op.sinks, op.q.width // op.head_dim)
            )
    return True


def pool_entry(op: p.Stateful) -> tuple[tuple[int, ...], torch.dtype]:
    """This is PyTorch's layout too, so a layer can read the cache that either has written."""
    assert isinstance(op, p.Attention)
    return (p.PAGE, op.kv_heads, attention.stored_width(op)), op.cache_dtype


def compile(
    instructions: Sequence[p.Instruction], inputs: Sequence[p.Value], outputs: Sequence[p.Value]
) -> p.Segment:
    fused, dtypes = fuse(instructions, outputs), read_dtypes(instructions, outputs)
    last_use = {value: made for made, _, reads in fused for value in reads if value not in outputs}

    def segment(step: p.Step, given: Sequence[Tensor]) -> list[Tensor]:
        values = {v: Held(x.contiguous()) for v, x in zip(inputs, given, strict=True)}
        for made, op, reads in fused:
            values[made] = _run(op, values, step, made.width, dtypes[made])
            for value in reads:
                if last_use.get(value) == made:
                    values.pop(value, None)
        return [values[value].dense(torch.float32) for value in outputs]

    return segment


def _run(
    op: Fused, values: dict[p.Value, Held], step: p.Step, width: int, dtypes: set[torch.dtype]
) -> Held:
    dtype = rowwise.stored_dtype(dtypes)
    match op:
        case p.Embed():
            ids = step.token_ids if op.rows is None else op.rows[step.token_ids]
            if isinstance(op.table, Tensor):
                return Held(op.table[ids].contiguous())
            return Held(dequantize(take_rows(op.table, ids), torch.float32))
        case AddNorm(add, residual, norm):
            operands = values[add.x], values[add.y], add.alpha
            values[residual], normed = rowwise.norm(norm, *operands, dtypes)
            return normed
        case p.RmsNorm():
            return rowwise.norm(op, values[op.x], None, 0.0, dtypes)[1]
        case p.Linear():
            return rowwise.linear(op, values[op.x], width, dtype)
        case p.Columns():
            return values[op.x].columns(op.start, op.length, op.groups)
        case p.Join():
            return rowwise.join(values[op.x], values[op.y], op.groups, dtype)
        case p.Add():
            return elementwise("add", values[op.x], values[op.y], op.alpha, dtype)
        case p.Scale():
            weight = None
            if op.weight is not None:  # Every row reads the same one.
                count = op.weight.numel()
                weight = Held(op.weight.view(-1), View(count, 0, 0, count, 0))
            return elementwise("scale", values[op.x], weight, op.factor, dtype)
        case p.Clamp():
            name = "soft_clamp" if op.is_soft else "clamp"
            return elementwise(name, values[op.x], None, op.limit, dtype)
        case p.Activate():
            up = values[op.up] if op.up else None
            return elementwise("activate", values[op.x], up, 0.0, dtype, op.gate)
        case p.SigmoidGate():
            return elementwise("sigmoid_gate", values[op.x], values[op.logits], 0.0, dtype)
        case Heads():
            return attention.rope(op, values, dtype)
        case FusedAttention():
            return attention.attention(op, values, step, dtype)
        case p.Route():
            return rowwise.route(op, values[op.logits])
        case p.Moe():
            return rowwise.experts(op, values[op.x], values[op.routing])
    raise NotImplementedError(type(op).__name__)
