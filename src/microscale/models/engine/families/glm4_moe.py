"""GLM-4.5: Qwen3's attention with or without its norms, and DeepSeek-V3's experts."""

from typing import Any

from ....backends.primitives import Value
from ..builder import Builder
from ..registry import binds
from . import deepseek_v3, llama
from .common import causal_lm

binds("glm4_moe.Glm4MoeRMSNorm")(llama.rms_norm)
binds("glm4_moe.Glm4MoeMLP")(llama.mlp)
binds("glm4_moe.Glm4MoeTopkRouter")(deepseek_v3.router)
binds("glm4_moe.Glm4MoeMoE")(deepseek_v3.moe)
binds("glm4_moe.Glm4MoeDecoderLayer")(llama.layer)
binds("glm4_moe.Glm4MoeModel")(llama.trunk)
binds("glm4_moe.Glm4MoeForCausalLM")(causal_lm)


@binds("glm4_moe.Glm4MoeAttention")
def attention(b: Builder, m: Any, x: Value, cos_sin: Value, window: int | None) -> Value:
    bind = llama.normed_attention if m.use_qk_norm else llama.attention
    return bind(b, m, x, cos_sin, window)
