"""Granite and GraniteMoE: Llama with multipliers for the embedding, the blocks and the logits."""

from typing import Any

from ....backends import primitives as p
from ....backends.primitives import Value
from ..builder import Builder
from ..registry import binds
from . import gpt_oss, llama, mixtral
from .common import causal_lm

binds("granite.GraniteRMSNorm", "granitemoe.GraniteMoeRMSNorm")(llama.rms_norm)
binds("granite.GraniteAttention", "granitemoe.GraniteMoeAttention")(llama.attention)
binds("granite.GraniteMLP")(llama.mlp)
binds("granitemoe.GraniteMoeTopKRouter")(mixtral.router)
binds("granitemoe.GraniteMoeMoE")(gpt_oss.moe)


@binds("granite.GraniteDecoderLayer", "granitemoe.GraniteMoeDecoderLayer")
def layer(b: Builder, m: Any, x: Value, cos_sin: Value, window: int | None) -> Value:
    attended = b(m.self_attn, b(m.input_layernorm, x), cos_sin, window)
    x = b.emit(p.Add(x, attended, m.residual_multiplier))
    mlp = m.block_sparse_moe if hasattr(m, "block_sparse_moe") else m.mlp
    return b.emit(p.Add(x, b(mlp, b(m.post_attention_layernorm, x)), m.residual_multiplier))


@binds("granite.GraniteModel", "granitemoe.GraniteMoeModel")
def trunk(b: Builder, m: Any) -> Value:
    return llama.trunk(b, m, multiplier=m.embedding_multiplier)


@binds("granite.GraniteForCausalLM", "granitemoe.GraniteMoeForCausalLM")
def model(b: Builder, m: Any) -> Value:
    return b.emit(p.Scale(causal_lm(b, m), 1 / m.config.logits_scaling))
