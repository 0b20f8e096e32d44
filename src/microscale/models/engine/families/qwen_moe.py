"""The experts of Qwen3-MoE, and of Qwen2-MoE, which adds a gated shared expert."""

from typing import Any

from ....backends import primitives as p
from ....backends.primitives import Value
from ..builder import Builder
from ..registry import binds
from . import llama
from .common import causal_lm

binds("qwen2_moe.Qwen2MoeRMSNorm", "qwen3_moe.Qwen3MoeRMSNorm")(llama.rms_norm)
binds("qwen2_moe.Qwen2MoeMLP", "qwen3_moe.Qwen3MoeMLP")(llama.mlp)
binds("qwen2_moe.Qwen2MoeAttention")(llama.attention)
binds("qwen3_moe.Qwen3MoeAttention")(llama.normed_attention)
binds("qwen2_moe.Qwen2MoeDecoderLayer", "qwen3_moe.Qwen3MoeDecoderLayer")(llama.layer)
binds("qwen2_moe.Qwen2MoeModel")(llama.trunk_with_layer_types)
binds("qwen3_moe.Qwen3MoeModel")(llama.trunk_with_one_window)
binds("qwen2_moe.Qwen2MoeForCausalLM", "qwen3_moe.Qwen3MoeForCausalLM")(causal_lm)


@binds("qwen3_moe.Qwen3MoeTopKRouter", "qwen2_moe.Qwen2MoeTopKRouter")
def router(b: Builder, m: Any, x: Value) -> Value:
    logits = b.emit(p.Linear(x, m.weight))
    return b.emit(p.Route(logits, m.top_k, renormalizes=bool(m.norm_topk_prob)))


@binds("qwen3_moe.Qwen3MoeSparseMoeBlock")
def moe(b: Builder, m: Any, x: Value) -> Value:
    return b.experts(m.experts, x, b.require(m.gate, x))


@binds("qwen2_moe.Qwen2MoeSparseMoeBlock")
def moe_with_shared_expert(b: Builder, m: Any, x: Value) -> Value:
    shared = b.emit(p.SigmoidGate(b(m.shared_expert, x), b(m.shared_expert_gate, x)))
    return b.emit(p.Add(moe(b, m, x), shared))
