"""Llama, and the dense models that differ from it in a few lines: Mistral, Qwen2 and Qwen3."""

from collections.abc import Callable
from typing import Any

from ....backends import primitives as p
from ....backends.primitives import Value
from ..builder import Builder
from ..registry import binds
from .common import activate, causal_lm, check_attention, layers_of, window_by_layer


@binds("llama.LlamaRMSNorm", "mistral.MistralRMSNorm", "qwen2.Qwen2RMSNorm", "qwen3.Qwen3RMSNorm")
def rms_norm(b: Builder, m: Any, x: Value, size: int | None = None) -> Value:
    return b.emit(p.RmsNorm(x, m.weight, size or x.width, m.variance_epsilon))


@binds("llama.LlamaMLP", "mistral.MistralMLP", "qwen2.Qwen2MLP", "qwen3.Qwen3MLP")
def mlp(b: Builder, m: Any, x: Value) -> Value:
    return b(m.down_proj, activate(b, m.act_fn, b(m.gate_proj, x), b(m.up_proj, x)))


def projections(b: Builder, m: Any, x: Value) -> list[Value]:
    return [b(part, x) for part in (m.q_proj, m.k_proj, m.v_proj)]


def attend(
    b: Builder, m: Any, qkv: list[Value], cos_sin: Value, window: int | None, sinks: Any = None
) -> Value:
    """Applies RoPE and attention, which leaves the output projection."""
    check_attention(m, window)
    q, k = (b.emit(p.Rope(part, cos_sin, m.head_dim)) for part in qkv[:2])
    return b.attention(q, k, qkv[2], m.head_dim, m.scaling, window, sinks)


@binds("llama.LlamaAttention", "mistral.MistralAttention", "qwen2.Qwen2Attention")
def attention(b: Builder, m: Any, x: Value, cos_sin: Value, window: int | None) -> Value:
    return b(m.o_proj, attend(b, m, projections(b, m, x), cos_sin, window))


@binds("qwen3.Qwen3Attention")
def normed_attention(b: Builder, m: Any, x: Value, cos_sin: Value, window: int | None) -> Value:
    q, k, v = projections(b, m, x)
    qkv = [b(m.q_norm, q, size=m.head_dim), b(m.k_norm, k, size=m.head_dim), v]
    return b(m.o_proj, attend(b, m, qkv, cos_sin, window))


@binds("llama.LlamaDecoderLayer", "mistral.MistralDecoderLayer")
@binds("qwen2.Qwen2DecoderLayer", "qwen3.Qwen3DecoderLayer")
def layer(b: Builder, m: Any, x: Value, cos_sin: Value, window: int | None) -> Value:
    x = b.emit(p.Add(x, b(m.self_attn, b(m.input_layernorm, x), cos_sin, window)))
    return b.emit(p.Add(x, b(m.mlp, b(m.post_attention_layernorm, x))))


@binds("llama.LlamaModel")
def trunk(
    b: Builder,
    m: Any,
    window: Callable[[Any, int], int | None] = lambda config, index: None,
    multiplier: float | None = None,
    is_doubled: bool = True,
) -> Value:
    """`window` gives the mask's sliding window, from the configuration and a layer's index."""
    cos_sin = b.rope(m.rotary_emb, is_doubled=is_doubled)
    x = b.embed(m.embed_tokens)
    x = x if multiplier is None else b.emit(p.Scale(x, multiplier))
    for index, own in enumerate(layers_of(b, m)):
        x = b(own, x, cos_sin, window(m.config, index))
    return b(m.norm, x)


@binds("mistral.MistralModel")
def trunk_with_one_window(b: Builder, m: Any) -> Value:
    return trunk(b, m, lambda config, index: config.sliding_window)


@binds("qwen2.Qwen2Model", "qwen3.Qwen3Model")
def trunk_with_layer_types(b: Builder, m: Any) -> Value:
    return trunk(b, m, window_by_layer)


binds("llama.LlamaForCausalLM", "mistral.MistralForCausalLM")(causal_lm)
binds("qwen2.Qwen2ForCausalLM", "qwen3.Qwen3ForCausalLM")(causal_lm)
