"""Architecture: the metadata keys and tensors of the Llama shape, which the others adjust."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ....models.layers import is_experts, owner_of, packed_shape
from .. import rope_factors
from ..layouts import Layout, experts_layout
from ..metadata import MetadataReader

_COMMON_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
HEAD_DIMS = ("attention.key_length", "attention.value_length", "rope.dimension_count")
ROPE_SCALING = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}

# transformers' module names, mapped to GGUF's. Layers' names omit "model.layers.N." and "blk.N.".
_TENSORS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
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
    "mlp.gate.e_score_correction": "exp_probs_b",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{
        f"mlp.{shared}.{part}_proj": f"ffn_{part}_shexp"
        for shared in ("shared_expert", "shared_experts")
        for part in ("gate", "up", "down")
    },
}
QKV_BIASES = ("attn_q.bias", "attn_k.bias", "attn_v.bias")
# llama.cpp runs without these tensors, as if they were filled with the value.
_IF_ABSENT = dict.fromkeys((*QKV_BIASES, "exp_probs_b.bias"), 0.0)
_IF_ABSENT |= dict.fromkeys(("ffn_down_exps.scale", "layer_output_scale.weight"), 1.0)
_NAME = re.compile(r"(model\.layers\.(?P<layer>\d+)\.)?(?P<part>.+?)(?P<kind>[._]bias|\.weight|)")


def kind_of(key: str) -> str:
    """Returns a GGUF tensor's name without its "blk.N."."""
    return key.split(".", 2)[-1] if key.startswith("blk.") else key


@dataclass(frozen=True)
class Architecture:
    name: str  # The architecture's name in GGUF. `model_type` is its name in transformers.
    model_type: str
    # Maps GGUF keys to config settings, beyond _COMMON_KEYS. "" removes one of those.
    own_keys: dict[str, str] = field(default_factory=dict)
    implied: dict[str, Any] = field(default_factory=dict)  # Settings that llama.cpp hard-codes.
    # Maps a boolean config setting to tensors. It is true if the file has any of them.
    optional: dict[str, tuple[str, ...]] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)  # Overrides for _TENSORS.
    whole_names: dict[str, str] = field(default_factory=dict)  # These get no ".weight" after them.
    rope_interleaved: bool = False  # If True, RoPE pairs row 2i with 2i + 1, not i with i + d/2.
    partial_rope: bool = False  # If True, RoPE may rotate only the start of each head.
    has_rope_factors: bool = False  # If True, llama.cpp applies rope_freqs.weight.
    has_mtp: bool = False  # If True, multi-token prediction layers may follow the last layer.
    needs_output: bool = False  # If True, output.weight is stored even when the head is tied.
    any_head_dim: bool = True  # If False, head_dim must be hidden_size / heads.
    unscaled: tuple[str, ...] = ()  # The tensors to which llama.cpp applies no global scale.
    # The kinds of weight whose NVFP4 global scale llama.cpp's build b9222 ignores.
    unscaled_in_b9222: tuple[str, ...] = ()

    @property
    def keys(self) -> dict[str, str]:
        return {key: name for key, name in (_COMMON_KEYS | self.own_keys).items() if name}

    def fits(self, metadata: dict[str, Any]) -> bool:
        """Whether a file of this name is this model type, since several can share a name."""
        return ("expert_count" in self.keys) == bool(metadata.get("expert_count"))

    def head_dim(self, config: Any) -> int:
        return rope_factors.head_dim(config)

    def rope(self, config: Any) -> dict[str, Any]:
        """Returns the RoPE parameters that the keys under "rope." describe."""
        return dict(config.rope_parameters)

    def without_effect(self, config: Any) -> set[str]:
        """Returns this architecture's settings that need not survive in GGUF's own keys."""
        return set()

    def to_metadata(self, config: Any) -> dict[str, Any]:
        """Returns what llama.cpp can do of `config`. The caller reads it back, and compares."""
        values = {key: getattr(config, setting) for key, setting in self.keys.items()}
        rope, size = self.rope(config), self.head_dim(config)
        if self.any_head_dim:
            values |= dict.fromkeys(HEAD_DIMS, size)
        if self.partial_rope:
            values["rope.dimension_count"] = int(size * rope.get("partial_rotary_factor", 1))
        values |= {"vocab_size": config.vocab_size, "rope.freq_base": rope["rope_theta"]}
        if rope["rope_type"] in ("linear", "yarn"):
            values |= {key: rope[name] for key, name in ROPE_SCALING.items() if rope.get(name)}
        return values

    def to_settings(self, keys: MetadataReader, tensors: Collection[str]) -> dict[str, Any]:
        """Returns the settings of a transformers config, from a file's keys and tensor names."""
        settings = self._attention(keys)
        defaults = self._defaults(keys, settings.get("head_dim", 1))
        settings |= {name: keys.take(key, defaults.get(key)) for key, name in self.keys.items()}
        if self.has_mtp:
            settings["num_hidden_layers"] -= keys.take_or_zero("nextn_predict_layers")
            if settings["num_hidden_layers"] < 1:
                raise keys.refusal("nextn_predict_layers")
        kinds = set(map(kind_of, tensors))
        settings |= {name: not kinds.isdisjoint(own) for name, own in self.optional.items()}
        return settings | self.implied | {"vocab_size": keys.take("vocab_size")}

    def _attention(self, keys: MetadataReader) -> dict[str, Any]:
        """Returns the settings for the heads' widths and for RoPE."""
        usual = keys.take("embedding_length") // keys.take("attention.head_count")
        size, rope = keys.take(HEAD_DIMS[0], usual), self._rope_parameters(keys)
        keys.expect(size, *HEAD_DIMS[: 2 if self.partial_rope else 3])
        if self.partial_rope:
            rope["partial_rotary_factor"] = keys.take("rope.dimension_count", size) / size
            # transformers truncates the product, so a fraction that rounds down would lose a row.
            keys.expect(min(int(size * rope["partial_rotary_factor"]), size), HEAD_DIMS[2])
        return {"head_dim": size, "rope_parameters": rope}

    def _rope_parameters(self, keys: MetadataReader) -> dict[str, Any]:
        rope = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base", 10000.0)}
        scaling = keys.get("rope.scaling.type")
        if scaling not in (None, "none", "linear", "yarn"):
            raise ValueError(
                f"{keys.source} has the rope scaling {scaling!r}, which microscale cannot map"
            )
        # The oldest files have rope.scale_linear, and no scaling type.
        names, unset = ("rope.scaling.factor", "rope.scale_linear"), (0,) if scaling else (0, 1)
        factors = [key for key in names if keys.get(key) is not None]
        if scaling == "none" or not factors or keys.get(factors[0]) in unset:
            return rope
        rope |= {"rope_type": scaling or "linear", "factor": keys.take(factors[0])}
        if scaling == "yarn":
            original = keys.take(
                "rope.scaling.original_context_length", keys.take("context_length")
            )
            rope["original_max_position_embeddings"] = original
            if self.model_type == "gpt_oss":
                rope["truncate"] = keys.get("rope.scaling.yarn_truncate") is True
        return rope

    def _defaults(self, keys: MetadataReader, size: int) -> dict[str, Any]:
        """Returns llama.cpp's defaults for keys that are not set."""
        defaults = {"attention.head_count_kv": keys.take("attention.head_count")}
        defaults |= {"attention.scale": size**-0.5, "embedding_scale": 1.0, "residual_scale": 1.0}
        defaults["expert_weights_scale"] = 1.0
        dense, sparse = "feed_forward_length", "expert_feed_forward_length"
        if sparse in self.keys and keys.get(sparse):
            defaults[dense] = keys.take(sparse)  # If no layer has a dense MLP, this is unused.
        elif self.keys.get(sparse) == "moe_intermediate_size":
            defaults[sparse] = keys.take(dense) // keys.take("expert_used_count")
        return defaults | {"expert_shared_feed_forward_length": keys.get(dense)}

    def rope_factors(self, skeleton: Any) -> Tensor | None:
        """Returns the values of rope_freqs.weight, if the model needs that tensor."""
        return rope_factors.to_tensor(skeleton) if self.has_rope_factors else None

    def with_rope_factors(self, config: Any, factors: Tensor | None, source: str) -> Any:
        """Returns the config's RoPE parameters, changed to agree with rope_freqs.weight."""
        if factors is None or (factors == 1).all():
            return config.rope_parameters
        return rope_factors.to_parameters(config, factors, self.has_rope_factors, source)

    def is_unused(self, key: str, config: Any) -> bool:
        """Whether llama.cpp loads this tensor of a layer, but leaves it out of the logits."""
        return self.has_mtp and int(key.split(".")[1]) >= config.num_hidden_layers

    def if_absent(self, key: str) -> float | None:
        """Returns the value that fills this tensor if a file lacks it, or None if it must not."""
        biases = [name for own in self.optional.values() for name in own if name.endswith("bias")]
        return (_IF_ABSENT | dict.fromkeys(biases, 0.0)).get(kind_of(key))

    def tensor_name(self, name: str) -> str:
        """Returns GGUF's name for one of the model's tensors, as it is stored in one piece."""
        match, table = _NAME.fullmatch(name.replace("block_sparse_moe.", "mlp.")), self.renamed
        assert match is not None
        layer, part = f"blk.{match['layer']}." if match["layer"] else "", match["part"]
        if part in self.whole_names:
            return layer + self.whole_names[part]
        if not (own := table.get(part) or _TENSORS.get(part)):
            raise ValueError(f"GGUF's {self.name} has no place for {name}")
        return f"{layer}{own}.{'bias' if 'bias' in match['kind'] else 'weight'}"

    def layout(self, skeleton: Any, name: str, split: bool = True) -> Layout:
        """Returns how a tensor is stored. Some files keep in one piece what we `split`."""
        key, shape = self.tensor_name(name), packed_shape(skeleton, name)
        module, attribute = owner_of(skeleton, name)
        if is_experts(module):
            return experts_layout(key, shape, module, attribute, split)
        layout = Layout({key: shape})
        if self.rope_interleaved and kind_of(key).startswith(("attn_q.", "attn_k.")):
            rows = torch.arange(shape[0]).view(-1, 2, self.head_dim(skeleton.config) // 2)
            return layout.with_rows(rows.mT.flatten())
        return layout.squeezed() if kind_of(key) == "ffn_gate_inp_shexp.weight" else layout
