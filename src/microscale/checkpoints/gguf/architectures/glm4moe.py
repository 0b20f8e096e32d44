"""glm4moe: DeepSeek-V3's experts under ordinary attention, with RoPE on part of each head."""

from .base import QKV_BIASES
from .deepseek2 import EXPERT_KEYS, DeepseekMoe

ARCHITECTURE = DeepseekMoe(
    "glm4moe",
    "glm4_moe",
    EXPERT_KEYS,
    optional={"attention_bias": QKV_BIASES, "use_qk_norm": ("attn_q_norm.weight",)},
    renamed={"post_attention_layernorm": "post_attention_norm"},
    partial_rope=True,
    has_mtp=True,
    unscaled_in_b9222=("experts", "linear"),
)
