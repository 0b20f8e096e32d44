"""The architectures that go to and from GGUF: one row each, which serves both directions."""

import re
from dataclasses import dataclass, field
from typing import Any

_COMMON_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_EXPERT_KEYS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}

# By the model's names. A name ending in _exps comes as a gate and an up, or as a down.
_TOP_TENSORS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
}
_LAYER_TENSORS = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.sinks": "attn_sinks",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
}
_QKV_BIASES = ("attn_q.bias", "attn_k.bias", "attn_v.bias")
_NAME = re.compile(r"(model\.layers\.(?P<layer>\d+)\.)?(?P<part>.+?)(?P<kind>[._]bias|\.weight|)")


@dataclass(frozen=True)
class Architecture:
    name: str  # GGUF's
    model_type: str  # transformers'
    own_keys: dict[str, str] = field(default_factory=dict)  # metadata keys, to settings
    implied: dict[str, Any] = field(default_factory=dict)  # settings that llama.cpp builds in
    # Settings that are true just when some layer has one of these biases.
    optional: dict[str, tuple[str, ...]] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)  # exceptions to _LAYER_TENSORS
    pairs_neighbours: bool = False  # whether rotation pairs row 2i with 2i + 1, not i with i + d/2
    has_rope_factors: bool = False  # whether llama.cpp applies a tensor of them
    needs_output: bool = False  # even where the head is tied
    any_head_size: bool = True  # or only hidden_size / heads
    # The kinds of weights whose NVFP4 global scale llama.cpp's build b9222 leaves out.
    once_unscaled: tuple[str, ...] = ()

    @property
    def keys(self) -> dict[str, str]:
        return _COMMON_KEYS | self.own_keys

    def may_lack(self, tensor_name: str) -> bool:
        """Whether this is a bias that llama.cpp does without."""
        return tensor_name.endswith(sum(self.optional.values(), _QKV_BIASES))

    def tensor_name(self, name: str) -> str:
        """GGUF's name for one of the model's parameters."""
        match = _NAME.fullmatch(name.replace("block_sparse_moe.", "mlp."))
        table = _LAYER_TENSORS | self.renamed if match and match["layer"] else _TOP_TENSORS
        if match is None or match["part"] not in table:
            raise ValueError(f"GGUF's {self.name} has no place for {name}")
        layer = f"blk.{match['layer']}." if match["layer"] else ""
        return f"{layer}{table[match['part']]}.{'bias' if 'bias' in match['kind'] else 'weight'}"


_ATTENTION_BIAS: dict[str, tuple[str, ...]] = {"attention_bias": (*_QKV_BIASES, "attn_output.bias")}
ARCHITECTURES = (
    Architecture(
        "llama",
        "llama",
        optional=_ATTENTION_BIAS | {"mlp_bias": ("ffn_gate.bias", "ffn_up.bias", "ffn_down.bias")},
        pairs_neighbours=True,
        has_rope_factors=True,
    ),
    Architecture("llama", "mixtral", _EXPERT_KEYS, pairs_neighbours=True, has_rope_factors=True),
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
        pairs_neighbours=True,
        has_rope_factors=True,
        once_unscaled=("experts",),
    ),
    Architecture("qwen2", "qwen2", any_head_size=False, once_unscaled=("linear",)),
    Architecture("qwen3", "qwen3"),
    Architecture(
        "qwen3moe",
        "qwen3_moe",
        _EXPERT_KEYS | {"expert_feed_forward_length": "moe_intermediate_size"},
        implied={"norm_topk_prob": True},
    ),
    Architecture(
        "olmoe",
        "olmoe",
        _EXPERT_KEYS,
        needs_output=True,
        any_head_size=False,
        once_unscaled=("experts", "linear"),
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
        once_unscaled=("experts",),
    ),
)


def for_model(model_type: str, source: str) -> Architecture:
    for architecture in ARCHITECTURES:
        if architecture.model_type == model_type:
            return architecture
    known = ", ".join(architecture.model_type for architecture in ARCHITECTURES)
    raise ValueError(f"{source} is a {model_type}; microscale writes GGUF for {known}")


def for_file(metadata: dict[str, Any], source: str) -> Architecture:
    name = metadata.get("general.architecture")
    has_experts = bool(metadata.get(f"{name}.expert_count"))
    for architecture in ARCHITECTURES:
        if (architecture.name, "expert_count" in architecture.keys) == (name, has_experts):
            return architecture
    known = ", ".join(dict.fromkeys(architecture.name for architecture in ARCHITECTURES))
    raise ValueError(f"{source} has the architecture {name!r}; of GGUF, microscale reads {known}")
