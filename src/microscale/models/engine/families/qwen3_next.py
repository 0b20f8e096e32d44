"""Qwen3-Next: Qwen3.5, but DeltaNet's projections are fused, and grouped by key head."""

from typing import Any

import torch
from torch import Tensor

from ....backends import primitives as p
from ....backends.primitives import Value
from ..builder import Builder
from ..registry import binds
from . import llama, qwen3_5, qwen_moe
from .common import causal_lm

binds("qwen3_next.Qwen3NextRMSNorm")(qwen3_5.rms_norm)
binds("qwen3_next.Qwen3NextRMSNormGated")(qwen3_5.gated_norm)
binds("qwen3_next.Qwen3NextAttention")(qwen3_5.attention)
binds("qwen3_next.Qwen3NextMLP")(llama.mlp)
binds("qwen3_next.Qwen3NextTopKRouter")(qwen_moe.router)
binds("qwen3_next.Qwen3NextSparseMoeBlock")(qwen_moe.moe_with_shared_expert)
binds("qwen3_next.Qwen3NextDecoderLayer")(qwen3_5.layer)
binds("qwen3_next.Qwen3NextModel")(llama.trunk)
binds("qwen3_next.Qwen3NextForCausalLM")(causal_lm)


@binds("qwen3_next.Qwen3NextGatedDeltaNet")
def delta_net(b: Builder, m: Any, x: Value) -> Value:
    qkvz, ba, groups = b(m.in_proj_qkvz, x), b(m.in_proj_ba, x), m.num_k_heads
    values, heads = m.value_dim // groups, m.num_v_heads // groups
    convolved = 2 * m.head_k_dim + values
    places = (qkvz, 0, convolved), (qkvz, convolved, values), (ba, heads, heads), (ba, 0, heads)
    qkv, z, decay, beta = (b.emit(p.Columns(v, at, count, groups)) for v, at, count in places)
    taps = b.derived(_by_key_head, m.conv1d.weight, m.key_dim, groups)
    return qwen3_5.recur(b, m, qkv, z, decay, beta, taps, groups)


def _by_key_head(weight: Tensor, key_dim: int, groups: int) -> Tensor:
    """Puts the convolution's channels in the projection's order, which saves moving every row."""
    parts = weight.squeeze(1).tensor_split([key_dim, 2 * key_dim])
    return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], 1).flatten(0, 1)
