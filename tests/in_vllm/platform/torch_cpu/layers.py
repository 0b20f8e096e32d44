"""Attention over a KV cache [blocks, heads, tokens, head_dim], and unquantized experts."""

import torch
from torch.nn import functional

__all__ = [
    "cpu_attention_with_kv_cache",
    "cpu_attn_reshape_and_cache",
    "cpu_fused_moe",
    "prepack_moe_weight",
]


def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, places, *_):
    places, block = places[: len(keys)], key_cache.shape[2]
    is_real = places >= 0
    where = places[is_real] // block, slice(None), places[is_real] % block
    key_cache[where], value_cache[where] = keys[is_real], values[is_real]


def cpu_attention_with_kv_cache(queries, key_cache, value_cache, out, starts, lengths, *settings):
    scale, is_causal, alibi, window, tables, soft_cap, _, sinks, *_ = settings
    assert is_causal and alibi is None and not soft_cap
    group = queries.shape[1] // key_cache.shape[1]
    for index in range(len(starts) - 1):
        own, positions = slice(starts[index], starts[index + 1]), torch.arange(lengths[index])
        blocks = tables[index, positions // key_cache.shape[2]]
        keys, values = (
            cache[blocks, :, positions % cache.shape[2]].repeat_interleave(group, 1).float()
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhd,khd->hqk", queries[own].float(), keys) * scale
        ages = positions[-scores.shape[1] :, None] - positions
        is_hidden = (ages < 0) | (ages >= window) if window > 0 else ages < 0
        scores = scores.masked_fill(is_hidden, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        total = total if sinks is None else total.logaddexp(sinks.float()[:, None, None])
        out[own] = torch.einsum("hqk,khd->qhd", (scores - total).exp(), values)


def prepack_moe_weight(weight, out, isa):
    out.copy_(weight)


def cpu_fused_moe(out, x, gate_up, down, bias, _, weights, ids, is_weighted, activation, isa):
    assert activation == "silu" and bias is None and not is_weighted
    gate, up = torch.einsum("th,tkfh->tkf", x, gate_up[ids]).chunk(2, -1)
    each = torch.einsum("tkf,tkhf->tkh", functional.silu(gate) * up, down[ids])
    out.copy_((each * weights[..., None]).sum(1))
