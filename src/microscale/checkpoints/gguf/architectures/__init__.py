"""The GGUF architectures. One of the Llama shape is a row here, and any other has a file."""

from typing import Any

from ..metadata import under
from . import deepseek2, gemma4, glm4moe, qwen35moe
from .base import QKV_BIASES, Architecture

_EXPERT_KEYS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_ATTENTION_BIAS: dict[str, tuple[str, ...]] = {"attention_bias": (*QKV_BIASES, "attn_output.bias")}
ARCHITECTURES = (
    Architecture(
        "llama",
        "llama",
        optional=_ATTENTION_BIAS | {"mlp_bias": ("ffn_gate.bias", "ffn_up.bias", "ffn_down.bias")},
        rope_interleaved=True,
        has_rope_factors=True,
    ),
    Architecture("llama", "mixtral", _EXPERT_KEYS, rope_interleaved=True, has_rope_factors=True),
    Architecture(
        "granitemoe",
        "granitemoe",
        _EXPERT_KEYS
        | {
            "attention.scale": "attention_multiplier",
            "embedding_scale": "embedding_multiplier",
            "residual_scale": "residual_multiplier",
            "logit_scale": "logits_scaling",
        },
        optional=_ATTENTION_BIAS,
        rope_interleaved=True,
        has_rope_factors=True,
        unscaled_in_b9222=("experts",),
    ),
    Architecture("qwen2", "qwen2", any_head_dim=False, unscaled_in_b9222=("linear",)),
    Architecture(
        "qwen2moe",
        "qwen2_moe",
        qwen35moe.EXPERT_KEYS,
        optional={"qkv_bias": QKV_BIASES},
        needs_output=True,
        any_head_dim=False,
        unscaled_in_b9222=("experts", "linear"),
    ),
    Architecture("qwen3", "qwen3"),
    Architecture(
        "qwen3moe",
        "qwen3_moe",
        _EXPERT_KEYS | {"expert_feed_forward_length": "moe_intermediate_size"},
        implied={"norm_topk_prob": True},
    ),
    qwen35moe.ARCHITECTURE,
    Architecture(
        "olmoe",
        "olmoe",
        _EXPERT_KEYS,
        needs_output=True,
        any_head_dim=False,
        unscaled_in_b9222=("experts", "linear"),
    ),
    Architecture(
        "gpt-oss",
        "gpt_oss",
        _EXPERT_KEYS
        | {
            "expert_feed_forward_length": "intermediate_size",
            "attention.sliding_window": "sliding_window",
        },
        renamed={"post_attention_layernorm": "post_attention_norm"},
        needs_output=True,
        unscaled_in_b9222=("experts",),
    ),
    *deepseek2.ARCHITECTURES,
    glm4moe.ARCHITECTURE,
    gemma4.ARCHITECTURE,
)


def for_model(model_type: str, source: str) -> Architecture:
    for architecture in ARCHITECTURES:
        if architecture.model_type == model_type:
            return architecture
    known = ", ".join(architecture.model_type for architecture in ARCHITECTURES)
    raise ValueError(f"{source} is a {model_type}; microscale writes GGUF for {known}")


def for_file(metadata: dict[str, Any], saved_as: Any, source: str) -> Architecture:
    """Of the rows that fit the file, prefers the model type that microscale `saved_as`."""
    name = metadata.get("general.architecture")
    own = under(f"{name}.", metadata)
    if rows := [row for row in ARCHITECTURES if row.name == name and row.fits(own)]:
        return next((row for row in rows if row.model_type == saved_as), rows[0])
    known = ", ".join(dict.fromkeys(architecture.name for architecture in ARCHITECTURES))
    raise ValueError(f"{source} has the architecture {name!r}; of GGUF, microscale reads {known}")
