"""Paged attention and the recurrent primitives in PyTorch. Their fields hold tensors here."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..backends.primitives import PAGE, Attention, CausalConv, Stateful, Step
from ..tensor import QuantizedTensor
from .codec import dequantize, quantize

_BLOCK = 32  # A quantized cache stores a vector's 8-bit codes, padded to blocks, then its scales.


def pool_entry(op: Stateful) -> tuple[tuple[int, ...], torch.dtype]:
    if isinstance(op, Attention):
        dtype = torch.uint8 if op.cache_format else op.cache_dtype
        return (PAGE, op.kv_heads, sum(_stored_widths(op))), dtype
    if isinstance(op, CausalConv):
        return (op.weight.shape[1] - 1, op.x.width), torch.float32
    return (op.a.width, op.key_dim, op.v.width // op.a.width), torch.float32


def _stored_widths(op: Any) -> list[int]:
    widths = [op.head_dim] if op.is_latent else [op.head_dim, op.value_dim]
    return [-(-width // _BLOCK) * (_BLOCK + 1) if op.cache_format else width for width in widths]


def _encode(op: Any, x: Tensor) -> Tensor:
    heads = x.unflatten(1, (op.kv_heads, -1))
    if op.cache_format is None:
        return heads.to(op.cache_dtype)
    q = quantize(heads, op.cache_format)
    return torch.cat([q.codes, q.scales], -1)


def _decode(op: Any, stored: Tensor, width: int) -> Tensor:
    if op.cache_format is None:
        return stored.float()
    blocks = stored.shape[-1] // (_BLOCK + 1)
    codes, scales = stored.split([blocks * _BLOCK, blocks], -1)
    return dequantize(QuantizedTensor(op.cache_format, codes, scales, (*codes.shape[:-1], width)))


def _batches(step: Step) -> Iterator[tuple[slice, int, int | None]]:
    """Yields (rows, sequences, end position) for sequences that have equally many rows each."""
    if step.runs is None:
        yield slice(None), len(step.positions), None
    else:
        for first, rows, start in step.runs:
            yield slice(first, first + rows), 1, start + rows


def attention(op: Any, step: Step) -> Tensor:
    pool, table = step.pools[op.pool], step.tables[op.table]
    if op.k is not None:
        written = torch.cat([_encode(op, x) for x in (op.k, op.v) if x is not None], -1)
        pool[table[step.sequences, step.positions // PAGE], step.positions % PAGE] = written
    results = []
    for rows, count, end in _batches(step):
        positions = step.positions[rows].view(count, -1)
        pages = table[step.sequences[rows].view(count, -1)[:, 0]]
        first = 0
        if end is not None:
            first = max(end - positions.shape[1] + 1 - (op.window or end), 0) // PAGE
            pages = pages[:, first : -(-end // PAGE)]
        seen = torch.arange(pages.shape[1] * PAGE, device=pool.device) + first * PAGE
        distance = positions[..., None] - seen
        mask = (distance >= 0) & (distance < op.window) if op.window else distance >= 0
        # Unwritten positions may hold NaN, which a zero weight would not cancel.
        stored = pool[pages.clamp(min=0)].flatten(1, 2).where(mask.any(1)[..., None, None], 0)
        results.append(_attend(op, op.q[rows].view(*positions.shape, -1), stored, mask))
    return torch.cat(results)


def _attend(op: Any, q: Tensor, stored: Tensor, mask: Tensor) -> Tensor:
    """Takes q [S, T, width], `stored` [S, L, KV heads, width] and a mask [S, T, L]."""
    parts = stored.split(_stored_widths(op), -1)
    keys = _decode(op, parts[0], op.head_dim)
    values = keys[..., : op.value_dim] if op.is_latent else _decode(op, parts[1], op.value_dim)
    queries = q.unflatten(2, (op.kv_heads, -1, op.head_dim)) * op.scale
    scores = torch.einsum("sthgd,slhd->sthgl", queries, keys)
    scores.masked_fill_(~mask[:, :, None, None], -torch.inf)
    if op.sinks is not None:
        sinks = op.sinks.float().view(op.kv_heads, -1, 1).expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, sinks], -1)
    weights = scores.softmax(-1)[..., : keys.shape[1]]
    return torch.einsum("sthgl,slhd->sthgd", weights, values).flatten(2).flatten(0, 1)


def _states(op: Any, step: Step, rows: slice, count: int) -> tuple[Tensor, Tensor]:
    """Returns the sequences' slots and their states, which are zero at position 0."""
    sequences, positions = (t[rows].view(count, -1)[:, 0] for t in (step.sequences, step.positions))
    slots = step.tables[op.table][sequences, 0]
    states = step.pools[op.pool][slots]
    return slots, states.masked_fill_((positions == 0).view(-1, *[1] * (states.ndim - 1)), 0)


def causal_conv(op: Any, step: Step) -> Tensor:
    results, taps = [], op.weight.shape[1]
    for rows, count, _ in _batches(step):
        slots, earlier = _states(op, step, rows, count)
        inputs = torch.cat([earlier, op.x[rows].unflatten(0, (count, -1))], 1)
        step.pools[op.pool][slots] = inputs[:, inputs.shape[1] - taps + 1 :]
        y = (inputs.unfold(1, taps, 1) * op.weight.float()).sum(-1).flatten(0, 1)
        results.append(functional.silu(y if op.bias is None else y + op.bias))
    return torch.cat(results)


def gated_delta(op: Any, step: Step) -> Tensor:
    heads = op.a.shape[1]

    def unit(x: Tensor) -> Tensor:
        x = x.unflatten(1, (-1, op.key_dim))
        x = x * x.square().sum(-1, keepdim=True).add_(1e-6).rsqrt_()
        return x.repeat_interleave(heads // x.shape[1], 1)

    decay = (-op.a_log.float().exp() * functional.softplus(op.a + op.dt_bias)).exp()
    q, k, v = unit(op.q) * op.key_dim**-0.5, unit(op.k), op.v.unflatten(1, (heads, -1))
    everything, results = (q, k, v, decay[..., None], op.b.sigmoid()[..., None]), []
    for rows, count, _ in _batches(step):
        slots, state = _states(op, step, rows, count)
        tokens = [part[rows].unflatten(0, (count, -1)).unbind(1) for part in everything]
        for query, key, value, kept, beta in zip(*tokens, strict=True):
            state *= kept[..., None]
            delta = beta * (value - (key[:, :, None] @ state)[:, :, 0])
            state.addcmul_(key[..., None], delta[:, :, None])
            results.append((query[:, :, None] @ state).flatten(1))
        step.pools[op.pool][slots] = state
    return torch.cat(results)
