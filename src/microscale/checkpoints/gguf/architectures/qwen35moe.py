"""qwen35moe: Gated DeltaNet layers between gated attention layers, with a gated shared expert."""

from collections.abc import Collection
from typing import Any

import torch

from ..layouts import Layout
from ..metadata import MetadataReader
from .base import Architecture, kind_of

EXPERT_KEYS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_LINEAR, _FULL = "linear_attention", "full_attention"
_SECTIONS, _USUAL_SECTIONS = "rope.dimension_sections", [11, 11, 10]
# These tensors end in one row for each value head, or in one for each of its channels.
_BY_HEAD = ("ssm_a", "ssm_dt.bias", "ssm_alpha.weight", "ssm_beta.weight")
_BY_CHANNEL = ("attn_qkv.weight", "attn_gate.weight", "ssm_conv1d.weight")


def _rotates_every_pair(sections: Any, pairs: int) -> bool:
    """Whether llama.cpp's interleaved M-RoPE gives each pair one of a text's three positions."""
    is_sound = isinstance(sections, list) and len(sections) == 4
    if not is_sound or not all(isinstance(n, int) and n >= 0 for n in sections):
        return False
    used = range(min(sum(sections), pairs, 1 << 16))
    return bool(used) and all(pair < 3 * sections[pair % 3] for pair in used)


class _Qwen35Moe(Architecture):
    def to_metadata(self, config: Any) -> dict[str, Any]:
        sections = config.rope_parameters.get("mrope_section", _USUAL_SECTIONS)
        return super().to_metadata(config) | {
            _SECTIONS: [*sections, 0],
            "ssm.inner_size": config.linear_key_head_dim * config.linear_num_value_heads,
            "attention.recurrent_layers": [kind == _LINEAR for kind in config.layer_types],
            # Older builds of llama.cpp read only this.
            "full_attention_interval": [*config.layer_types, _FULL].index(_FULL) + 1,
        }

    def to_settings(self, keys: MetadataReader, tensors: Collection[str]) -> dict[str, Any]:
        settings = super().to_settings(keys, tensors)
        size, heads = settings["linear_key_head_dim"], settings["linear_num_value_heads"]
        keys.expect(size * heads, "ssm.inner_size")  # Key and value heads are equally wide.
        if heads % settings["linear_num_key_heads"]:
            raise keys.refusal("ssm.group_count")

        sections = keys.raw(_SECTIONS)
        if not _rotates_every_pair(sections, keys.take("rope.dimension_count") // 2):
            raise keys.refusal(_SECTIONS)
        settings["rope_parameters"] |= {"mrope_section": sections[:3], "mrope_interleaved": True}

        interval, layers = keys.take("full_attention_interval", 4), keys.take("block_count")
        usual = [(layer + 1) % interval != 0 for layer in range(layers)]
        is_linear = keys.per_layer("attention.recurrent_layers", usual)
        kinds = [_LINEAR if flag else _FULL for flag in is_linear[: settings["num_hidden_layers"]]]
        return settings | {"linear_value_head_dim": size, "layer_types": kinds}

    def layout(self, skeleton: Any, name: str, split: bool = True) -> Layout:
        layout, config = super().layout(skeleton, name, split), skeleton.config
        key, shape = next(iter(layout.shapes.items()))
        kind, size = kind_of(key), config.linear_value_head_dim
        # Value head v belongs to key head v // (V / K) in transformers, and to v % K in llama.cpp.
        heads = torch.arange(config.linear_num_value_heads)
        order = heads.view(config.linear_num_key_heads, -1).mT.flatten()
        if kind in _BY_HEAD + _BY_CHANNEL:
            rows, own = torch.arange(shape[0]), len(heads) * (1 if kind in _BY_HEAD else size)
            rows[-own:] = rows[-own:].view(len(heads), -1)[order].flatten()
            layout = layout.with_rows(rows)
        if kind == "ssm_out.weight":
            return layout.with_columns(order, size)
        if kind == "ssm_conv1d.weight":
            return layout.squeezed()
        if kind == "ssm_a":
            return layout.computed(lambda a_log: -a_log.exp(), lambda a: (-a).log())
        if kind.endswith("_norm.weight") and kind != "ssm_norm.weight":
            return layout.computed(lambda weight: weight + 1, lambda gain: gain - 1)
        return layout


ARCHITECTURE = _Qwen35Moe(
    "qwen35moe",
    "qwen3_5_moe_text",
    {
        **EXPERT_KEYS,
        "feed_forward_length": "",
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
    },
    renamed={
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.dt": "ssm_dt",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
    },
    whole_names={"linear_attn.A_log": "ssm_a"},
    partial_rope=True,
    has_mtp=True,
)
