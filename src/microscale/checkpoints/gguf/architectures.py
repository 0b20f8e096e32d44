"""Each GGUF architecture's metadata keys, tensor names and row order, for reading and writing."""

import functools
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...models.layers import from_moe_order, is_experts, owner_of, to_moe_order
from ..checkpoint import AnyTensor, LazyTensor
from ..values import concatenate, take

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

# transformers' module names, mapped to GGUF's. GGUF splits ffn_gate_up_exps into gate and up.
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
    name: str  # The architecture's name in GGUF. `model_type` is its name in transformers.
    model_type: str
    own_keys: dict[str, str] = field(default_factory=dict)  # Extra GGUF keys -> config settings.
    implied: dict[str, Any] = field(default_factory=dict)  # Settings that llama.cpp hard-codes.
    # Maps a boolean config setting to bias tensors. It is true if the file has any of them.
    optional: dict[str, tuple[str, ...]] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)  # Overrides for _LAYER_TENSORS.
    rope_interleaved: bool = False  # If True, RoPE pairs row 2i with 2i + 1, not i with i + d/2.
    has_rope_factors: bool = False  # If True, llama.cpp applies rope_freqs.weight.
    needs_output: bool = False  # If True, output.weight is stored even when the head is tied.
    any_head_dim: bool = True  # If False, head_dim must be hidden_size / heads.
    # The kinds of weight whose NVFP4 global scale llama.cpp's build b9222 ignores.
    unscaled_in_b9222: tuple[str, ...] = ()

    @property
    def keys(self) -> dict[str, str]:
        return _COMMON_KEYS | self.own_keys

    def may_lack(self, tensor_name: str) -> bool:
        """Whether this is a bias that llama.cpp treats as optional."""
        return tensor_name.endswith(sum(self.optional.values(), _QKV_BIASES))

    def tensor_name(self, name: str) -> str:
        """Returns GGUF's name for one of the model's parameters."""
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


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def pieces_of(tensor_name: str) -> list[str]:
    """Returns the names that GGUF stores a tensor under. Experts' gate and up are separate."""
    if "ffn_gate_up_exps" in tensor_name:
        return [tensor_name.replace("gate_up", half) for half in ("gate", "up")]
    return [tensor_name]


def split_qkv(key: str, fused: LazyTensor, config: Any) -> dict[str, LazyTensor]:
    """Splits a fused QKV tensor into Q, K and V. Returns {} if it has the wrong number of rows."""
    kv_heads = config.num_key_value_heads
    heights = [head_dim(config) * n for n in (config.num_attention_heads, kv_heads, kv_heads)]
    parts, first = {}, 0
    for letter, rows in zip("qkv", heights, strict=True):
        part = fused.mapped(functools.partial(take, axis=0, index=slice(first, first + rows)))
        shape, nbytes = (rows, *fused.shape[1:]), fused.nbytes * rows // sum(heights)
        parts[key.replace("qkv", letter)] = LazyTensor(shape, fused.format, nbytes, part.read)
        first += rows
    return parts if fused.shape[0] == first else {}


def to_file(
    architecture: Architecture, skeleton: Any, name: str, values: AnyTensor
) -> list[AnyTensor]:
    """Converts one of the model's tensors into the GGUF tensors that `pieces_of` names."""
    module, attribute = owner_of(skeleton, name)
    if isinstance(values, Tensor):
        values = to_moe_order(values, module, attribute)
    if is_experts(module) and attribute.startswith("gate_up"):
        half = values.shape[1] // 2
        return [take(values, 1, slice(first, first + half)) for first in (0, half)]
    rows = _rope_row_order(architecture, skeleton, name, len(values))
    return [values if rows is None else take(values, 0, rows)]


def to_model(
    architecture: Architecture, skeleton: Any, name: str, pieces: list[AnyTensor]
) -> AnyTensor:
    values = concatenate(pieces, 1)
    module, attribute = owner_of(skeleton, name)
    if is_experts(module) and isinstance(values, Tensor):
        return from_moe_order(values, module, attribute)
    rows = _rope_row_order(architecture, skeleton, name, len(values))
    return values if rows is None else take(values, 0, rows.argsort())


def _rope_row_order(
    architecture: Architecture, skeleton: Any, name: str, rows: int
) -> Tensor | None:
    """Returns the model's row for each row in the file, or None if the order is the same."""
    if not architecture.rope_interleaved or name.split(".")[-2] not in ("q_proj", "k_proj"):
        return None
    return torch.arange(rows).view(-1, 2, head_dim(skeleton.config) // 2).mT.flatten()
