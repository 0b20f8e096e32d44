"""gpt-oss: attention with sinks, a window on some layers, and a router with a bias."""

from typing import Any

from ....backends import primitives as p
from ....backends.primitives import Value
from ..builder import Builder
from ..registry import binds
from . import llama
from .common import causal_lm, window_by_layer

binds("gpt_oss.GptOssRMSNorm")(llama.rms_norm)
binds("gpt_oss.GptOssDecoderLayer")(llama.layer)
binds("gpt_oss.GptOssForCausalLM")(causal_lm)


@binds("gpt_oss.GptOssAttention")
def attention(b: Builder, m: Any, x: Value, cos_sin: Value, window: int | None) -> Value:
    return b(m.o_proj, llama.attend(b, m, llama.projections(b, m, x), cos_sin, window, m.sinks))


@binds("gpt_oss.GptOssTopKRouter")
def router(b: Builder, m: Any, x: Value) -> Value:
    # A softmax over the chosen logits equals a softmax over all of them, renormalized.
    return b.emit(p.Route(b.emit(p.Linear(x, m.weight, m.bias)), m.top_k))


@binds("gpt_oss.GptOssMLP")
def moe(b: Builder, m: Any, x: Value) -> Value:
    return b.experts(m.experts, x, b.require(m.router, x))


@binds("gpt_oss.GptOssModel")
def trunk(b: Builder, m: Any) -> Value:
    return llama.trunk(b, m, window_by_layer, is_doubled=False)
