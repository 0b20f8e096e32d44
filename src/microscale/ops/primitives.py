"""The engine's primitives in PyTorch: the reference for every backend's, and their fallback.

Packed matmuls still run on the device's backend. Without `step.runs` nothing is read back to the
host, so a step can be captured as a CUDA graph.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..backends import primitives as p
from ..backends.interface import Experts
from ..numerics.gates import apply_gate
from . import stateful
from .codec import decode
from .experts import run_experts
from .matmul import linear

pool_entry = stateful.pool_entry


def supports(operation: p.Operation) -> bool:
    return True


def compile(
    instructions: Sequence[p.Instruction], inputs: Sequence[p.Value], outputs: Sequence[p.Value]
) -> p.Segment:
    last_use = {value: i for i, (_, op) in enumerate(instructions) for value in p.inputs_of(op)}

    def segment(step: p.Step, given: Sequence[Tensor]) -> list[Tensor]:
        values = dict(zip(inputs, given, strict=True))
        for index, (made, operation) in enumerate(instructions):
            values[made] = _run(operation, values, step)
            for value in p.inputs_of(operation):
                if last_use[value] == index and value not in outputs:
                    values.pop(value, None)
        return [values[value].contiguous() for value in outputs]

    return segment


def _run(operation: p.Operation, values: dict[p.Value, Tensor], step: p.Step) -> Tensor:
    if isinstance(operation, p.Call):
        return operation.function(*(values[value] for value in operation.inputs)).float()
    # From here on, the operation's fields hold tensors in place of values.
    kind: Any = type(operation)
    op = kind._make(values[f] if isinstance(f, p.Value) else f for f in operation)
    match operation:
        case p.Embed():
            ids = step.token_ids if op.rows is None else op.rows[step.token_ids]
            if isinstance(op.table, Tensor):
                return op.table[ids].float()
            return decode(op.table, ids, torch.float32)
        case p.RmsNorm():
            return _rms_norm(op)
        case p.Linear():
            return _linear(op)
        case p.Columns():
            return _parts(op.x, op.groups)[..., op.start : op.start + op.length].flatten(1)
        case p.Join():
            return torch.cat([_parts(op.x, op.groups), _parts(op.y, op.groups)], -1).flatten(1)
        case p.Add():
            return op.x.add(op.y, alpha=op.alpha)
        case p.Scale():
            return op.x * op.factor if op.weight is None else op.x * op.factor * op.weight
        case p.Clamp():
            limit = op.limit
            return (op.x / limit).tanh_().mul_(limit) if op.is_soft else op.x.clamp(-limit, limit)
        case p.Activate():
            return apply_gate(op.x if op.up is None else torch.cat([op.x, op.up], -1), op.gate)
        case p.SigmoidGate():
            return op.x * op.logits.sigmoid()
        case p.Rope():
            return _rope(op)
        case p.Route():
            return _route(op)
        case p.Moe():
            ids, weights = op.routing.chunk(2, -1)
            experts = Experts(op.gate_up, op.down, op.gate_up_bias, op.down_bias, op.gate)
            routed = ids.long(), weights.contiguous(), op.activation_format
            return run_experts(_rounded(op), experts, *routed, out_dtype=torch.float32)
        case p.Attention():
            return stateful.attention(op, step)
        case p.CausalConv():
            return stateful.causal_conv(op, step)
        case p.GatedDelta():
            return stateful.gated_delta(op, step)


def _parts(x: Tensor, count: int) -> Tensor:
    return x.unflatten(1, (count, -1))


def _rounded(op: Any) -> Tensor:
    return op.x if op.activation_format else op.x.to(op.input_dtype)


def _rms_norm(op: Any) -> Tensor:
    groups = op.x.unflatten(1, (-1, op.size))
    normed = groups * groups.square().mean(-1, keepdim=True).add_(op.epsilon).rsqrt_()
    return (normed if op.weight is None else normed * (op.weight.float() + op.offset)).flatten(1)


def _linear(op: Any) -> Tensor:
    x, weight, format = _rounded(op), op.weight, op.activation_format
    if not isinstance(weight, Tensor):
        return linear(x, weight, op.bias, activation_format=format, out_dtype=torch.float32)
    # A float32 input is not rounded to a narrower weight's dtype, since a router may need it all.
    dtype = torch.promote_types(x.dtype, weight.dtype)
    x, weight = x.to(dtype), weight.to(dtype)
    if weight.ndim == 2:
        y = functional.linear(x, weight).float()
    else:
        y = (_parts(x, len(weight)).transpose(0, 1) @ weight.mT).transpose(0, 1).flatten(1).float()
    return y if op.bias is None else y + op.bias


def _rope(op: Any) -> Tensor:
    heads, width = op.x.unflatten(1, (-1, op.head_dim)).clone(), op.cos_sin.shape[1]
    own, (cosine, sine) = heads[..., op.start : op.start + width], op.cos_sin[:, None].chunk(2, -1)
    first, second = (own[..., ::2], own[..., 1::2]) if op.is_interleaved else own.chunk(2, -1)
    first[:], second[:] = first * cosine - second * sine, second * cosine + first * sine
    return heads.flatten(1)


def _route(op: Any) -> Tensor:
    is_softmax = op.scoring == "softmax"
    scores = op.logits.softmax(-1) if is_softmax else op.logits.sigmoid()
    # A softmax can round distinct logits into ties.
    rank = op.logits if is_softmax and op.bias is None and op.groups == 1 else scores
    rank = rank if op.bias is None else rank + op.bias
    if op.top_groups < op.groups:
        grouped = _parts(rank, op.groups)
        best = _best(grouped.topk(2).values.sum(-1), op.top_groups)
        is_out = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, False)
        rank = grouped.masked_fill(is_out[..., None], -torch.inf).flatten(1)
    ids = _best(rank, op.top_k)
    weights = scores.gather(1, ids)
    if op.renormalizes:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    weights = weights * op.factor
    weights = weights if op.expert_scales is None else weights * op.expert_scales[ids]
    return torch.cat([ids.float(), weights], 1)


def _best(rank: Tensor, count: int) -> Tensor:
    return rank.argsort(dim=-1, descending=True, stable=True)[:, :count]
