"""MiniMax-M2: queries and keys are normalized across all heads, and the router is a sigmoid."""

from typing import Any

from torch import Tensor

from ....backends import primitives as p
from ....backends.primitives import Value
from ..builder import Builder
from ..registry import binds
from . import llama
from .common import causal_lm

binds("minimax_m2.MiniMaxM2RMSNorm")(llama.rms_norm)
binds("minimax_m2.MiniMaxM2DecoderLayer")(llama.layer)
binds("minimax_m2.MiniMaxM2Model")(llama.trunk)
binds("minimax_m2.MiniMaxM2ForCausalLM")(causal_lm)


@binds("minimax_m2.MiniMaxM2Attention")
def attention(b: Builder, m: Any, x: Value, cos_sin: Value, window: int | None) -> Value:
    q, k, v = llama.projections(b, m, x)
    return b(m.o_proj, llama.attend(b, m, [b(m.q_norm, q), b(m.k_norm, k), v], cos_sin, window))


@binds("minimax_m2.MiniMaxM2TopKRouter")
def router(b: Builder, m: Any, x: Value, bias: Tensor) -> Value:
    return b.emit(p.Route(b.emit(p.Linear(x, m.weight)), m.top_k, "sigmoid", bias=bias))


@binds("minimax_m2.MiniMaxM2SparseMoeBlock")
def moe(b: Builder, m: Any, x: Value) -> Value:
    return b.experts(m.experts, x, b.require(m.gate, x, m.e_score_correction_bias))
