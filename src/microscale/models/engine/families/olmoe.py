"""OLMoE: queries and keys are normalized across all heads, and then may be clipped."""

from typing import Any

from ....backends import primitives as p
from ....backends.primitives import Value
from ..builder import Builder, UnsupportedError
from ..registry import binds
from . import llama, qwen_moe
from .common import causal_lm

binds("olmoe.OlmoeRMSNorm")(llama.rms_norm)
binds("olmoe.OlmoeTopKRouter")(qwen_moe.router)
binds("olmoe.OlmoeSparseMoeBlock")(qwen_moe.moe)
binds("olmoe.OlmoeDecoderLayer")(llama.layer)
binds("olmoe.OlmoeModel")(llama.trunk)
binds("olmoe.OlmoeForCausalLM")(causal_lm)


@binds("olmoe.OlmoeAttention")
def attention(b: Builder, m: Any, x: Value, cos_sin: Value, window: int | None) -> Value:
    q, k, v = llama.projections(b, m, x)
    qkv = [b(m.q_norm, q), b(m.k_norm, k), v]
    if (limit := m.config.clip_qkv) is not None:
        if limit <= 0:
            raise UnsupportedError(f"its clip_qkv is {limit}")
        qkv = [b.emit(p.Clamp(part, limit)) for part in qkv]
    return b(m.o_proj, llama.attend(b, m, qkv, cos_sin, window))
