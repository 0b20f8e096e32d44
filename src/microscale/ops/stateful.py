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
_SCORES = 1 << 25  # Attention takes so few queries at a time that it holds this many scores.
_DELTA_CHUNK = 64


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
        first = positions.new_zeros(())  # The column of each sequence's first page here.
        if end is not None:
            start = max(end - positions.shape[1] + 1 - (op.window or end), 0) // PAGE
            first, pages = first + start, pages[:, start : -(-end // PAGE)]
        elif op.window and (width := -(-op.window // PAGE) + 1) < pages.shape[1]:
            first = ((positions + 1 - op.window) // PAGE).clamp(0, pages.shape[1] - width)
            pages = pages.gather(1, first + torch.arange(width, device=pool.device))
        seen = torch.arange(pages.shape[1] * PAGE, device=pool.device) + first * PAGE
        distance = positions[..., None] - seen.unsqueeze(-2)
        mask = (distance >= 0) & (distance < op.window) if op.window else distance >= 0
        # Unwritten positions may hold NaN, which a zero weight would not cancel.
        stored = (
            pool[pages.clamp(min=0)].flatten(1, 2).masked_fill_(~mask.any(1)[..., None, None], 0)
        )
        parts = stored.split(_stored_widths(op), -1)
        keys = _decode(op, parts[0], op.head_dim)
        values = keys[..., : op.value_dim] if op.is_latent else _decode(op, parts[1], op.value_dim)
        q = op.q[rows].view(*positions.shape, -1)
        size = max(_SCORES // (q.shape[2] // op.head_dim * keys.shape[1]), 1)
        for own, visible in zip(q.split(size, 1), mask.split(size, 1), strict=True):
            results.append(_attend(op, own, keys, values, visible))
    return torch.cat(results)


def _attend(op: Any, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Takes q [S, T, width], keys and values [S, L, KV heads, width] and a mask [S, T, L]."""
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

    log_decay = -op.a_log.float().exp() * functional.softplus(op.a + op.dt_bias)
    q, k, v = unit(op.q) * op.key_dim**-0.5, unit(op.k), op.v.unflatten(1, (heads, -1))
    everything, results = (q, k, v, log_decay[..., None], op.b.sigmoid()[..., None]), []
    for rows, count, _ in _batches(step):
        slots, state = _states(op, step, rows, count)
        by_head = [part[rows].unflatten(0, (count, -1)).transpose(1, 2) for part in everything]
        for chunk in zip(*(part.split(_DELTA_CHUNK, 2) for part in by_head), strict=True):
            results.append(_delta_chunk(state, *chunk).transpose(1, 2).flatten(2).flatten(0, 1))
        step.pools[op.pool][slots] = state
    return torch.cat(results)


def _delta_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> Tensor:
    """Advances `state` [S, heads, key, value] in place over tokens [S, heads, T, width].

    Each token's update depends linearly on the earlier ones, so one triangular solve gives all.
    """
    tokens, kept = q.shape[2], log_decay.cumsum(2).exp()
    # This is the decay from token j to token i. Differences of one running sum would cancel.
    between = log_decay.expand(-1, -1, -1, tokens).tril(-1).cumsum(2).exp().tril()
    updates = beta * (v - kept * (k @ state))
    if tokens > 1:
        overlaps = beta * between * (k @ k.mT)
        updates = torch.linalg.solve_triangular(overlaps, updates, upper=False, unitriangular=True)
    y = kept * (q @ state) + (between * (q @ k.mT)) @ updates
    state.mul_(kept[:, :, -1:]).add_((k * between[:, :, -1, :, None]).mT @ updates)
    return y
