"""deepseek2: latent attention (MLA), with shared experts and a router that picks groups."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..layouts import Layout
from ..metadata import MetadataReader
from .base import HEAD_DIMS, ROPE_SCALING, Architecture

EXPERT_KEYS = {
    "expert_count": "n_routed_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_scale": "routed_scaling_factor",
}
SOFTMAX, SIGMOID = 1, 2  # Values of expert_gating_func.
_GLM_VOCABULARY = 154880
_MSCALE = "rope.scaling.yarn_log_multiplier"  # It holds a tenth of YaRN's mscale_all_dim.


class DeepseekMoe(Architecture):
    """DeepSeek-V3's sigmoid router and leading dense layers, which GLM shares."""

    def without_effect(self, config: Any) -> set[str]:
        keeps_every_group = (config.n_group or 1) == (config.topk_group or 1)
        return {"n_group", "topk_group"} if keeps_every_group else set()

    def to_metadata(self, config: Any) -> dict[str, Any]:
        values = super().to_metadata(config) | self._router_metadata(config)
        return values | {"leading_dense_block_count": self._dense_layers(config)}

    def _dense_layers(self, config: Any) -> int:
        return int(config.first_k_dense_replace)

    def _router_metadata(self, config: Any) -> dict[str, Any]:
        values = {"expert_gating_func": SIGMOID, "expert_weights_norm": bool(config.norm_topk_prob)}
        if config.n_group and config.topk_group and config.topk_group < config.n_group:
            values |= {"expert_group_count": config.n_group}
            values |= {"expert_group_used_count": config.topk_group}
        return values

    def to_settings(self, keys: MetadataReader, tensors: Collection[str]) -> dict[str, Any]:
        settings = super().to_settings(keys, tensors) | self._router_settings(keys)
        return settings | {"first_k_dense_replace": keys.take_or_zero("leading_dense_block_count")}

    def _router_settings(self, keys: MetadataReader) -> dict[str, Any]:
        if keys.get("expert_gating_func"):
            keys.expect(SIGMOID, "expert_gating_func")
        groups = keys.take_or_zero("expert_group_count") or 1
        used = keys.take("expert_group_used_count") if groups > 1 else 1
        # A group is scored by its two best experts.
        if (
            used > groups
            or keys.take("expert_count") % groups
            or keys.take("expert_count") < 2 * groups
        ):
            raise keys.refusal("expert_group_count")
        renormalizes = bool(keys.get("expert_weights_norm"))
        return {"n_group": groups, "topk_group": used, "norm_topk_prob": renormalizes}


def _is_lite(layers: Any, vocabulary: Any) -> bool:
    """Whether llama.cpp takes the model to have no query LoRA, as it does by its size alone."""
    return layers in (26, 27) or (layers, vocabulary) == (48, 128256)


def _gating(metadata: dict[str, Any]) -> Any:
    """Returns expert_gating_func. llama.cpp knows GLM-4.7-Flash's early files by their size."""
    is_glm = metadata.get("vocab_size") == _GLM_VOCABULARY and metadata.get("block_count") in (
        47,
        48,
    )
    return metadata.get("expert_gating_func") or (SIGMOID if is_glm else SOFTMAX)


class _DeepseekV3(DeepseekMoe):
    def fits(self, metadata: dict[str, Any]) -> bool:
        return bool(_gating(metadata) != SOFTMAX and metadata.get("vocab_size") != _GLM_VOCABULARY)

    def to_metadata(self, config: Any) -> dict[str, Any]:
        rank, rotated, rope = config.kv_lora_rank, config.qk_rope_head_dim, config.rope_parameters
        # llama.cpp attends to the latent itself, as the one KV head.
        values = super().to_metadata(config) | {
            "attention.head_count_kv": 1,
            **dict(zip(HEAD_DIMS, (rank + rotated, rank, rotated), strict=True)),
            "attention.key_length_mla": config.qk_nope_head_dim + rotated,
            "attention.value_length_mla": config.v_head_dim,
            "attention.q_lora_rank": config.q_lora_rank or 0,
        }
        if rope["rope_type"] == "yarn" and rope.get("mscale_all_dim"):
            return values | {_MSCALE: rope["mscale_all_dim"] / 10}
        return {key: value for key, value in values.items() if key not in ROPE_SCALING}

    def _attention(self, keys: MetadataReader) -> dict[str, Any]:
        heads, rank = keys.take("attention.head_count"), keys.take("attention.kv_lora_rank")
        rotated, rope = keys.take("rope.dimension_count"), self._rope_parameters(keys)
        ending = "_mla" if keys.get("attention.key_length_mla") else ""  # Old files lack these.
        key, value = (keys.take(name + ending) for name in HEAD_DIMS[:2])
        keys.expect(1 if ending else heads, "attention.head_count_kv")
        keys.expect(rank + rotated if ending else key, HEAD_DIMS[0])
        keys.expect(rank if ending else value, HEAD_DIMS[1])
        # Under any scaling llama.cpp sharpens the softmax, which transformers does only by mscale.
        if rope["rope_type"] == "linear":
            raise keys.refusal("rope.scaling.factor")
        if rope["rope_type"] == "yarn":
            rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * keys.take(_MSCALE), 6))
        layers = keys.take("block_count") - keys.take_or_zero("nextn_predict_layers")
        query_rank = keys.take_or_zero("attention.q_lora_rank")
        return {
            "num_key_value_heads": heads,
            "q_lora_rank": None if _is_lite(layers, keys.get("vocab_size")) else query_rank or None,
            "qk_rope_head_dim": rotated,
            "qk_nope_head_dim": key - rotated,
            "v_head_dim": value,
            "rope_parameters": rope,
        }

    def layout(self, skeleton: Any, name: str, split: bool = True) -> Layout:
        """kv_b becomes each head's keys, transposed, and its values. No block survives that."""
        if not split or not name.endswith("kv_b_proj.weight"):
            return super().layout(skeleton, name, split)
        config, key = skeleton.config, self.tensor_name(name)
        heads, rank = config.num_attention_heads, config.kv_lora_rank
        widths = [config.qk_nope_head_dim, config.v_head_dim]

        def to_file(values: Tensor) -> list[Tensor]:
            k, v = values.unflatten(0, (heads, -1)).split(widths, 1)
            return [k.mT, v]

        def to_model(pieces: list[Tensor]) -> Tensor:
            return torch.cat([pieces[0].mT, pieces[1]], 1).flatten(0, 1)

        shapes: dict[str, tuple[int, ...]] = {
            key.replace("kv_b", "k_b"): (heads, rank, widths[0]),
            key.replace("kv_b", "v_b"): (heads, widths[1], rank),
        }
        return Layout(shapes, to_file, to_model, run=1)


class _DeepseekV2(_DeepseekV3):
    """A plain softmax router. It gets no groups, since llama.cpp would score them as V3 does."""

    def fits(self, metadata: dict[str, Any]) -> bool:
        return bool(_gating(metadata) == SOFTMAX)

    def without_effect(self, config: Any) -> set[str]:
        return {"n_group", "topk_group"}  # Only another topk_method, which is refused, reads them.

    def _router_metadata(self, config: Any) -> dict[str, Any]:
        return {"expert_gating_func": SOFTMAX}

    def _router_settings(self, keys: MetadataReader) -> dict[str, Any]:
        return {}


class _Glm4MoeLite(_DeepseekV3):
    """The same computation as DeepSeek-V3, with a list of the layers' kinds."""

    def fits(self, metadata: dict[str, Any]) -> bool:
        return bool(_gating(metadata) != SOFTMAX)

    def _dense_layers(self, config: Any) -> int:
        return [*config.mlp_layer_types, "sparse"].index("sparse")

    def to_settings(self, keys: MetadataReader, tensors: Collection[str]) -> dict[str, Any]:
        settings = super().to_settings(keys, tensors)
        dense, layers = settings.pop("first_k_dense_replace"), range(settings["num_hidden_layers"])
        return settings | {"mlp_layer_types": ["dense" if i < dense else "sparse" for i in layers]}


_TENSORS = {
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
}
ARCHITECTURES = [
    kind(
        "deepseek2",
        model_type,
        EXPERT_KEYS | {"attention.kv_lora_rank": "kv_lora_rank", "attention.head_count_kv": ""},
        renamed=_TENSORS,
        has_mtp=True,
        unscaled=("attn_q", "attn_q_a", "attn_q_b", "attn_kv_a_mqa"),
        unscaled_in_b9222=("experts", "linear"),
    )
    for kind, model_type in (
        (_DeepseekV2, "deepseek_v2"),
        (_DeepseekV3, "deepseek_v3"),
        (_Glm4MoeLite, "glm4_moe_lite"),
    )
]
