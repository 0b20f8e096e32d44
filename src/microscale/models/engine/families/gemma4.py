"""Gemma 4: a norm on each side of every block, and experts in parallel with a dense MLP.

Head size and RoPE depend on the layer's type. The smaller models also share KV caches between
layers, and give each layer an embedding of its own.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ....backends import primitives as p
from ....backends.primitives import Value
from ..builder import Builder
from ..registry import binds
from . import llama
from .common import activate, causal_lm, check_attention, embedding, layers_of, window_by_layer

binds("gemma4.Gemma4TextMLP")(llama.mlp)


@binds("gemma4.Gemma4RMSNorm")
def rms_norm(b: Builder, m: Any, x: Value, size: int | None = None) -> Value:
    weight = m.weight if m.with_scale else None
    return b.emit(p.RmsNorm(x, weight, size or x.width, m.variance_epsilon))


@binds("gemma4.Gemma4TextScaledWordEmbedding")
def scaled_embedding(b: Builder, m: Any) -> Value:
    # The model rounds the scale to its dtype: in bfloat16, the root of 2,816 is 53.
    return b.emit(p.Scale(embedding(b, m), float(m.embed_scale.to(m.weight.dtype))))


@binds("gemma4.Gemma4TextAttention")
def attention(
    b: Builder, m: Any, x: Value, cos_sin: Value, window: int | None, shared: dict[str, Value]
) -> Value:
    """`shared` has, for each type of layer, the attention whose KV cache later layers read."""
    check_attention(m, window)

    def rotated(norm: Any, part: Value) -> Value:
        return b.emit(p.Rope(b(norm, part, size=m.head_dim), cos_sin, m.head_dim))

    q = b(m.q_proj, x)
    if m.is_kv_shared_layer:
        attended = b.shared_attention(rotated(m.q_norm, q), shared[m.layer_type], m.scaling)
    else:
        k = b(m.k_proj, x)
        v = b(m.v_norm, k if m.v_proj is None else b(m.v_proj, x), size=m.head_dim)
        q, k = rotated(m.q_norm, q), rotated(m.k_norm, k)
        attended = b.attention(q, k, v, m.head_dim, m.scaling, window)
    if m.store_full_length_kv:
        shared[m.layer_type] = attended
    return b(m.o_proj, attended)


@binds("gemma4.Gemma4TextRouter")
def router(b: Builder, m: Any, x: Value) -> Value:
    logits = b(m.proj, b.emit(p.Scale(b(m.norm, x), m.scalar_root_size, m.scale)))
    return b.emit(p.Route(logits, m.config.top_k_experts, expert_scales=m.per_expert_scale))


@binds("gemma4.Gemma4TextDecoderLayer")
def layer(b: Builder, m: Any, x: Value, own_input: Value | None, *context: Any) -> Value:
    attended = b(m.self_attn, b(m.input_layernorm, x), *context)
    x = b.emit(p.Add(x, b(m.post_attention_layernorm, attended)))
    y = b(m.mlp, b(m.pre_feedforward_layernorm, x))
    if m.enable_moe_block:
        y, routing = b(m.post_feedforward_layernorm_1, y), b.require(m.router, x)
        routed = b.experts(m.experts, b(m.pre_feedforward_layernorm_2, x), routing)
        y = b.emit(p.Add(y, b(m.post_feedforward_layernorm_2, routed)))
    x = b.emit(p.Add(x, b(m.post_feedforward_layernorm, y)))
    if m.hidden_size_per_layer_input:
        gated = activate(b, m.act_fn, b(m.per_layer_input_gate, x), own_input)
        x = b.emit(p.Add(x, b(m.post_per_layer_input_norm, b(m.per_layer_projection, gated))))
    return b.emit(p.Scale(x, 1.0, m.layer_scalar))


@binds("gemma4.Gemma4TextModel")
def trunk(b: Builder, m: Any) -> Value:
    layers, types = layers_of(b, m), m.config.layer_types
    ropes = {kind: b.rope(m.rotary_emb, kind) for kind in dict.fromkeys(types)}
    x, width = b.embed(m.embed_tokens), m.hidden_size_per_layer_input
    inputs = _per_layer_inputs(b, m, x) if width else None
    shared: dict[str, Value] = {}
    for index, own in enumerate(layers):
        own_input = b.emit(p.Columns(inputs, index * width, width)) if inputs else None
        x = b(own, x, own_input, ropes[types[index]], window_by_layer(m.config, index), shared)
    return b(m.norm, x)


def _per_layer_inputs(b: Builder, m: Any, x: Value) -> Value:
    y = b.emit(p.Scale(b(m.per_layer_model_projection, x), m.per_layer_model_projection_scale))
    y = b(m.per_layer_projection_norm, y, size=m.hidden_size_per_layer_input)
    y = b.emit(p.Add(y, b.embed(m.embed_tokens_per_layer)))
    return b.emit(p.Scale(y, m.per_layer_input_scale))


@binds("gemma4.Gemma4ForCausalLM")
def model(b: Builder, m: Any) -> Value:
    logits, limit = causal_lm(b, m), m.config.get_text_config().final_logit_softcapping
    return logits if limit is None else b.emit(p.Clamp(logits, limit, is_soft=True))


@binds("gemma4.Gemma4ForConditionalGeneration")
def multimodal_model(b: Builder, m: Any) -> Value:
    """Without media, this class embeds the tokens that stand for media as padding."""
    logits, config = model(b, m), m.model.config
    marks = config.image_token_id, config.video_token_id, config.audio_token_id
    for index, (value, op) in enumerate(b.instructions):
        if isinstance(op, p.Embed):
            rows = _rows(op.table.shape[0], marks, config.text_config.pad_token_id, b.device)
            b.instructions[index] = value, op._replace(rows=rows)
    return logits


@functools.lru_cache(maxsize=4)
def _rows(count: int, marks: tuple[int | None, ...], pad: int, device: torch.device) -> Tensor:
    rows = torch.arange(count, device=device)
    rows[[mark for mark in marks if mark is not None and 0 <= mark < count]] = pad
    return rows
