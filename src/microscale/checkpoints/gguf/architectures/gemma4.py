"""gemma4: sliding and full attention with heads of different sizes, and experts beside an MLP."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..metadata import MetadataReader
from .base import HEAD_DIMS, Architecture, kind_of

_SLIDING, _FULL = "sliding_attention", "full_attention"
_PATTERN, _SHARED = "attention.sliding_window_pattern", "attention.shared_kv_layers"
_SLIDING_DIMS = tuple(f"{key}_swa" for key in HEAD_DIMS)
# Gemma 4 also has dense models, whose files lack these keys.
_EXPERT_KEYS = {
    "expert_count": "num_experts",
    "expert_used_count": "top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_UNROTATED = 1e30  # Dividing a frequency by this stops its rotation.


class _Gemma4(Architecture):
    def fits(self, metadata: dict[str, Any]) -> bool:
        return True

    def head_dim(self, config: Any) -> int:
        return int(config.per_layer_config[config.num_hidden_layers - 1].head_dim)

    def rope(self, config: Any) -> dict[str, Any]:
        return {"rope_type": "default", "rope_theta": config.rope_parameters[_FULL]["rope_theta"]}

    def without_effect(self, config: Any) -> set[str]:
        conditions = {
            "use_bidirectional_attention": config.use_bidirectional_attention == "vision",
            "vocab_size_per_layer_input": not config.hidden_size_per_layer_input,
            "use_double_wide_mlp": not config.num_kv_shared_layers,
            **dict.fromkeys(_EXPERT_KEYS.values(), not config.enable_moe_block),
        }
        return {name for name, holds in conditions.items() if holds}

    def to_metadata(self, config: Any) -> dict[str, Any]:
        count, shared = config.num_hidden_layers, config.num_kv_shared_layers
        layers = [config.per_layer_config[index] for index in range(count)]
        is_sliding = [kind == _SLIDING for kind in config.layer_types]
        wide = shared if config.use_double_wide_mlp else 0
        widths = [config.intermediate_size * (1 + (i >= count - wide)) for i in range(count)]
        values = super().to_metadata(config) | {
            "feed_forward_length": widths if wide else widths[0],
            "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
            _PATTERN: is_sliding,
            _SHARED: shared,
            **dict.fromkeys(_SLIDING_DIMS, layers[is_sliding.index(any(is_sliding))].head_dim),
            "rope.freq_base_swa": config.rope_parameters[_SLIDING]["rope_theta"],
            "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
            "final_logit_softcapping": config.final_logit_softcapping or 0,
        }
        experts = _EXPERT_KEYS if config.enable_moe_block else {}
        return values | {key: getattr(config, name) for key, name in experts.items()}

    def to_settings(self, keys: MetadataReader, tensors: Collection[str]) -> dict[str, Any]:
        settings = super().to_settings(keys, tensors)
        is_sliding, shared = keys.per_layer(_PATTERN), keys.take_or_zero(_SHARED)
        if is_sliding[-1]:
            raise keys.refusal(_PATTERN)  # transformers would change the last layer to a full one.
        # Shared layers read the last two of the others in llama.cpp, a sliding and a full one.
        own = len(is_sliding) - shared
        if own < 2 or (shared and is_sliding[own - 2 : own] != [True, False]):
            raise keys.refusal(_SHARED)
        widths = keys.per_layer("feed_forward_length")
        if widths not in ([widths[0]] * own + [widths[0] * k] * shared for k in (1, 2)):
            raise keys.refusal("feed_forward_length")

        size = keys.take(_SLIDING_DIMS[0])
        keys.expect(size, *_SLIDING_DIMS)
        kv_heads = keys.per_layer("attention.head_count_kv", settings["num_attention_heads"])
        layers = [
            {"head_dim": size if flag else settings["head_dim"], "num_key_value_heads": heads}
            for flag, heads in zip(is_sliding, kv_heads, strict=True)
        ]
        usual = layers[is_sliding.index(any(is_sliding))]
        full = settings["rope_parameters"]
        if full["rope_type"] != "default":
            raise keys.refusal("rope.scaling.factor")
        sliding = full | {"rope_theta": keys.take("rope.freq_base_swa", 10000.0)}
        experts = _EXPERT_KEYS if keys.get("expert_count") else {}
        return settings | {
            **usual,
            **{name: keys.take(key) for key, name in experts.items()},
            "enable_moe_block": bool(experts),
            "per_layer_config": {i: layer for i, layer in enumerate(layers) if layer != usual},
            "layer_types": [_SLIDING if flag else _FULL for flag in is_sliding],
            "rope_parameters": {_SLIDING: sliding, _FULL: full},
            "attention_k_eq_v": f"blk.{is_sliding.index(False)}.attn_v.weight" not in tensors,
            "num_kv_shared_layers": shared,
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "hidden_size_per_layer_input": keys.take_or_zero("embedding_length_per_layer_input"),
            "vocab_size_per_layer_input": settings["vocab_size"],
            "final_logit_softcapping": keys.take_or_zero("final_logit_softcapping") or None,
        }

    def rope_factors(self, skeleton: Any) -> Tensor:
        """Full attention rotates only the first pairs of each head, at the frequencies of all."""
        config = skeleton.config
        rope, size = config.rope_parameters[_FULL], self.head_dim(config)
        return _factors(int(rope.get("partial_rotary_factor", 1) * size // 2), size)

    def with_rope_factors(self, config: Any, factors: Tensor | None, source: str) -> Any:
        rope, size = self.rope(config), self.head_dim(config)
        pairs = size // 2 if factors is None else int((factors == 1).sum())
        share = 2 * pairs / size
        is_usual = factors is None or torch.equal(factors.float(), _factors(pairs, size))
        if not is_usual or int(share * size // 2) != pairs:
            raise ValueError(f"{source} uses a RoPE scaling that microscale cannot map")
        rope |= {"rope_type": "proportional", "partial_rotary_factor": share}
        return config.rope_parameters | {_FULL: rope}

    def is_unused(self, key: str, config: Any) -> bool:
        """Early checkpoints have keys and values even for the layers that share another's."""
        is_shared = int(key.split(".")[1]) >= config.num_hidden_layers - config.num_kv_shared_layers
        return is_shared and kind_of(key).startswith(("attn_k.", "attn_k_norm.", "attn_v."))


def _factors(pairs: int, size: int) -> Tensor:
    return torch.where(torch.arange(size // 2) < pairs, 1.0, _UNROTATED).float()


ARCHITECTURE = _Gemma4(
    "gemma4",
    "gemma4_text",
    {
        "attention.sliding_window": "sliding_window",
        "attention.head_count_kv": "",
        "feed_forward_length": "",
    },
    renamed={
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm": "post_ffw_norm",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "router.proj": "ffn_gate_inp",
        "experts.gate_up_proj": "ffn_gate_up_exps",
        "experts.down_proj": "ffn_down_exps",
        "layer_scalar": "layer_output_scale",
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
    },
    whole_names={
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    },
    unscaled=("per_layer_model_proj", "inp_gate", "proj"),
)
