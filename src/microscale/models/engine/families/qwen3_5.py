"""Qwen3.5, dense or with experts: Gated DeltaNet in most layers, and gated attention between."""

from typing import Any

from torch import Tensor

from ....backends import primitives as p
from ....backends.primitives import Value
from ....numerics.gates import Gate
from ..builder import Builder, UnsupportedError
from ..registry import binds
from . import llama, mixtral, qwen_moe
from .common import causal_lm


def _both(name: str) -> tuple[str, str]:
    return f"qwen3_5.Qwen3_5{name}", f"qwen3_5_moe.Qwen3_5Moe{name}"


binds(*_both("MLP"))(llama.mlp)
binds("qwen3_5_moe.Qwen3_5MoeTopKRouter")(mixtral.router)
binds("qwen3_5_moe.Qwen3_5MoeSparseMoeBlock")(qwen_moe.moe_with_shared_expert)
binds(*_both("TextModel"))(llama.trunk)
binds(*_both("ForCausalLM"), *_both("ForConditionalGeneration"))(causal_lm)


@binds(*_both("RMSNorm"))
def rms_norm(b: Builder, m: Any, x: Value, size: int | None = None) -> Value:
    return b.emit(p.RmsNorm(x, m.weight, size or x.width, m.eps, offset=1.0))


@binds(*_both("RMSNormGated"))
def gated_norm(b: Builder, m: Any, x: Value, gate: Value, size: int) -> Value:
    _check_silu(m)
    normed = b.emit(p.RmsNorm(x, m.weight, size, m.variance_epsilon))
    return b.emit(p.Activate(gate, normed, Gate("silu")))


@binds(*_both("Attention"))
def attention(b: Builder, m: Any, x: Value, cos_sin: Value, window: int | None) -> Value:
    both, k, v = llama.projections(b, m, x)
    size, heads = m.head_dim, both.width // (2 * m.head_dim)
    q, gate = (b.emit(p.Columns(both, start, size, heads)) for start in (0, size))
    qkv = [b(m.q_norm, q, size=size), b(m.k_norm, k, size=size), v]
    return b(m.o_proj, b.emit(p.SigmoidGate(llama.attend(b, m, qkv, cos_sin, window), gate)))


@binds(*_both("GatedDeltaNet"))
def delta_net(b: Builder, m: Any, x: Value) -> Value:
    parts = m.in_proj_qkv, m.in_proj_z, m.in_proj_a, m.in_proj_b
    qkv, z, decay, beta = (b(part, x) for part in parts)
    return recur(b, m, qkv, z, decay, beta, m.conv1d.weight.squeeze(1))


def recur(
    b: Builder,
    m: Any,
    qkv: Value,
    z: Value,
    decay: Value,
    beta: Value,
    taps: Tensor,
    groups: int = 1,
) -> Value:
    """Binds DeltaNet after its projections. Each of `groups` parts of qkv holds q, k and then v."""
    _check_silu(m)
    qkv = b.emit(p.CausalConv(qkv, taps, None, *b.state()))
    keys, values = m.key_dim // groups, m.value_dim // groups
    places = (0, keys), (keys, keys), (2 * keys, values)
    q, k, v = (b.emit(p.Columns(qkv, start, length, groups)) for start, length in places)
    y = b.emit(p.GatedDelta(q, k, v, decay, beta, m.A_log, m.dt_bias, m.head_k_dim, *b.state()))
    return b(m.out_proj, b.require(m.norm, y, z, m.head_v_dim))


def _check_silu(m: Any) -> None:
    if m.activation not in ("silu", "swish"):
        raise UnsupportedError(f"its activation is {m.activation}")


@binds(*_both("DecoderLayer"))
def layer(b: Builder, m: Any, x: Value, cos_sin: Value, window: int | None) -> Value:
    normed = b(m.input_layernorm, x)
    if m.block_type == "linear_attention":
        mixed = b.require(m.linear_attn, normed)
    else:
        mixed = b(m.self_attn, normed, cos_sin, window)
    x = b.emit(p.Add(x, mixed))
    return b.emit(p.Add(x, b(m.mlp, b(m.post_attention_layernorm, x))))
