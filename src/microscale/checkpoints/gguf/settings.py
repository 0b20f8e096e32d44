"""Converts between a transformers configuration and GGUF's metadata.

Written metadata is read back and compared with the configuration, so any setting that GGUF cannot
express is rejected, even one that this module does not know.
"""

import math
import warnings
from collections.abc import Collection
from typing import Any

import torch

from ...display import listed
from ...transformers_private import NAME_KEY
from ..checkpoint import LazyTensor
from .architectures import Architecture, head_dim

# These settings do not change the logits, or are compared separately.
_WITHOUT_EFFECT = {
    *("dtype", "architectures", "transformers_version", NAME_KEY, "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "head_dim"),
    *("initializer_range", "attention_dropout", "pretraining_tp", "max_window_layers"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise", "rope_parameters"),
}
_HEAD_DIMS = ("attention.key_length", "attention.value_length", "rope.dimension_count")
_SCALING = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_ZERO_IS_UNSET = (
    *("attention.scale", "embedding_scale", "residual_scale"),
    *("feed_forward_length", "expert_feed_forward_length", "rope.scaling.original_context_length"),
)
# Other GGUF writers add keys that we do not map. We accept each only at a neutral value, one that
# changes no logit, as listed below. Any other value describes a computation that we would leave
# out, so it is rejected even if llama.cpp ignores it today.
_AT_ANY_VALUE = (
    "tensor_data_layout",
    "attention.layer_norm_epsilon",  # Every supported architecture uses RMSNorm.
    "rope.dimension_sections",  # M-RoPE equals plain RoPE on text.
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",  # Only YaRN uses it, and `_rope` reads it then.
    *("pooling_type", "classifier.", "embedding_length_out"),  # For non-LM heads.
    "ssm.",  # A Granite hybrid without Mamba layers has these keys. Mamba tensors are rejected.
)
# llama.cpp takes zero for "not set" in most keys.
_AT_ZERO = (
    *("expert_count", "expert_used_count", "leading_dense_block_count"),
    *("expert_shared_count", "expert_shared_feed_forward_length", "nextn_predict_layers"),
    *("attention.clamp_kqv", "attention.max_alibi_bias", "rope.scaling.alpha"),
    *("attn_logit_softcapping", "router_logit_softcapping", "final_logit_softcapping"),
)
_AT_ZERO_OR_ONE = (
    *("expert_group_count", "expert_group_used_count", "expert_weights_scale"),
    *("moe_every_n_layers", "interleave_moe_layer_step"),
    *("embedding_scale", "residual_scale", "logit_scale"),
)
_SOFTMAX, _SOFTMAX_OF_TOP_K = 1, 3  # Values of GGUF's expert_gating_func.
_FOR_ACTIVATIONS = (".input_scale", ".k_scale", ".v_scale")
_OTHER_HEADS = ("cls.", "dense_2.", "dense_3.")


def _is_float_key(key: str) -> bool:
    """Whether llama.cpp expects a float under this key, rather than an integer."""
    return key.endswith(("epsilon", "scale", "freq_base", "factor", "scale_linear"))


def to_metadata(architecture: Architecture, config: Any) -> dict[str, Any]:
    """Returns GGUF metadata for `config`. Its keys omit the "<architecture>." prefix."""
    values = {key: getattr(config, setting) for key, setting in architecture.keys.items()}
    if architecture.any_head_dim:
        values |= dict.fromkeys(_HEAD_DIMS, head_dim(config))
    rope = config.rope_parameters
    values |= {"vocab_size": config.vocab_size, "rope.freq_base": rope["rope_theta"]}
    if rope["rope_type"] in ("linear", "yarn"):
        values |= {key: rope[name] for key, name in _SCALING.items() if rope.get(name)}
    return {key: float(value) if _is_float_key(key) else value for key, value in values.items()}


def to_config(
    architecture: Architecture,
    metadata: dict[str, Any],
    tensor_names: Collection[str],
    more: dict[str, Any],
    source: str,
) -> Any:
    """Builds a transformers config from GGUF metadata, plus the extra settings in `more`."""
    from transformers import AutoConfig

    keys = _MetadataReader(architecture.name, metadata, source)
    heads = keys.take("attention.head_count")
    size = keys.take(_HEAD_DIMS[0], keys.take("embedding_length") // heads)
    if any(keys.take(key, size) != size for key in _HEAD_DIMS[1:]):
        raise ValueError(f"{source} has different key, value and RoPE dimensions")
    defaults = _defaults(architecture, keys, heads, size)
    settings = {name: keys.take(key, defaults.get(key)) for key, name in architecture.keys.items()}
    settings |= architecture.implied | {"vocab_size": keys.take("vocab_size"), "head_dim": size}
    kinds = {name.split(".", 2)[-1] for name in tensor_names}
    settings |= {name: not kinds.isdisjoint(own) for name, own in architecture.optional.items()}
    rope = _rope(architecture, keys)
    try:
        plain: Any = AutoConfig.for_model(architecture.model_type, **settings, rope_parameters=rope)
        known = plain.to_dict()
        more = {key: value for key, value in more.items() if key in known and key[0] != "_"}
        settings["rope_parameters"] = rope
        config = type(plain)(**settings | more)
        if _contradicts(to_metadata(architecture, config), metadata):
            config = type(plain)(**more | settings)
    except Exception as error:  # transformers' validation raises many types.
        raise ValueError(f"transformers cannot take the settings of {source}: {error}") from error
    for key, value in metadata.items():
        if key not in keys.taken and not is_neutral(key, value, plain):
            raise ValueError(
                f"{source} sets {architecture.name}.{key}, which microscale cannot map"
            )
    return config


def _contradicts(recorded: dict[str, Any], metadata: dict[str, Any]) -> bool:
    """Whether another program edited the metadata, so that it differs from the config we saved."""

    def differs(one: Any, other: Any) -> bool:
        if isinstance(one, float) and isinstance(other, float):
            return not math.isclose(one, other, rel_tol=1e-6)
        return bool(one != other)

    keys = [*filter(_is_float_key, recorded), *_SCALING, "rope.scale_linear"]
    return any(differs(recorded.get(key), metadata.get(key)) for key in keys)


class _MetadataReader:
    """Reads metadata keys as llama.cpp does, and tracks which were read."""

    def __init__(self, prefix: str, metadata: dict[str, Any], source: str) -> None:
        self.source, self._prefix, self._metadata = source, prefix, metadata
        self.taken: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.taken.add(key)
        value = self._metadata.get(key, default)
        is_per_layer = isinstance(value, list) and len(value) == self._metadata.get("block_count")
        return value[0] if is_per_layer and len(set(value)) == 1 else value

    def take(self, key: str, default: float | None = None) -> Any:
        """Returns the key's value, which must be a positive number."""
        value = self.get(key, default)
        if value == 0 and key in _ZERO_IS_UNSET and default is not None:
            value = default
        kind = int | float if _is_float_key(key) else int
        if not isinstance(value, kind) or not 0 < value < math.inf:
            raise ValueError(f"{self.source} needs a positive {self._prefix}.{key}, not {value!r}")
        return float(value) if _is_float_key(key) else value


def _defaults(
    architecture: Architecture, keys: _MetadataReader, heads: int, size: int
) -> dict[str, float]:
    """Returns llama.cpp's defaults for keys that are not set."""
    defaults = {"attention.head_count_kv": heads, "attention.scale": size**-0.5}
    defaults |= {"embedding_scale": 1.0, "residual_scale": 1.0}
    dense, sparse = "feed_forward_length", "expert_feed_forward_length"
    if sparse in architecture.keys and keys.get(sparse):
        defaults[dense] = keys.take(sparse)  # No layer has a dense MLP, so this size is unused.
    elif architecture.name == "qwen3moe":
        defaults[sparse] = keys.take(dense) // keys.take("expert_used_count")
    return defaults


def _rope(architecture: Architecture, keys: _MetadataReader) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base", 10000.0)}
    scaling = keys.get("rope.scaling.type")
    if scaling not in (None, "none", "linear", "yarn"):
        raise ValueError(
            f"{keys.source} has the rope scaling {scaling!r}, which microscale cannot map"
        )
    # The oldest files have rope.scale_linear, and no scaling type.
    names = ("rope.scaling.factor", "rope.scale_linear")
    factors = [key for key in names if keys.get(key) is not None]
    if scaling == "none" or not factors or keys.get(factors[0]) in ((0,) if scaling else (0, 1)):
        return rope
    rope |= {"rope_type": scaling or "linear", "factor": keys.take(factors[0])}
    if scaling == "yarn":
        original = keys.take("rope.scaling.original_context_length", keys.take("context_length"))
        rope["original_max_position_embeddings"] = original
        if architecture.model_type == "gpt_oss":
            rope["truncate"] = keys.get("rope.scaling.yarn_truncate") is True
    return rope


def extra_settings(architecture: Architecture, skeleton: Any, source: str) -> dict[str, Any]:
    """Returns the settings that GGUF's keys would lose. Raises if the logits would change."""
    config = skeleton.config
    names = [architecture.tensor_name(name) for name in skeleton.state_dict()]
    rebuilt = to_config(architecture, to_metadata(architecture, config), names, {}, source)
    own, read_back = config.to_dict(), rebuilt.to_dict()
    changed = [
        key
        for key, value in read_back.items()
        if key not in _WITHOUT_EFFECT and own.get(key, value) != value
    ]
    changed += ["head_dim"] * (head_dim(config) != head_dim(rebuilt))
    is_tensor = architecture.has_rope_factors and config.rope_parameters["rope_type"] == "llama3"
    if not is_tensor and not _has_same_rope(skeleton, rebuilt):
        changed.append("rope_parameters")
    if changed:
        raise ValueError(
            f"GGUF's {architecture.name} cannot express {changed[0]} = {own[changed[0]]!r} of "
            f"{source}; save a folder instead"
        )
    kept = [key for key in _WITHOUT_EFFECT if key in read_back and key[0] != "_"]
    kept += [setting for key, setting in architecture.keys.items() if _is_float_key(key)]
    return {key: own[key] for key in sorted(kept) if own.get(key) is not None}


def _has_same_rope(skeleton: Any, other: Any) -> bool:
    if skeleton.config.rope_parameters["rope_type"] != other.rope_parameters["rope_type"]:
        return False
    rotary = type(skeleton.model.rotary_emb)
    own, theirs = rotary(skeleton.config), rotary(other)
    same_gain = math.isclose(own.attention_scaling, theirs.attention_scaling, rel_tol=1e-6)
    same_size = own.inv_freq.shape == theirs.inv_freq.shape
    return same_gain and same_size and torch.allclose(own.inv_freq, theirs.inv_freq, atol=0)


def is_neutral(key: str, value: Any, config: Any) -> bool:
    """Whether a metadata key that was not used to build `config` agrees with it."""
    rope, is_sliding = config.rope_parameters, config.model_type == "gpt_oss"
    if key in _AT_ANY_VALUE or f"{key.partition('.')[0]}." in _AT_ANY_VALUE:
        return True
    if key.startswith("rope.scaling.yarn_") and rope["rope_type"] != "yarn":
        return True
    if key.endswith("_swa") and not is_sliding:
        return True
    if key == "attention.sliding_window":
        return isinstance(value, int) and (value == 0 or value >= config.max_position_embeddings)
    allowed = _neutral_values(config).get(key, ())
    if isinstance(value, float):
        return any(math.isclose(value, a, rel_tol=1e-6) for a in allowed if not isinstance(a, list))
    return value in allowed


def _neutral_values(config: Any) -> dict[str, tuple[Any, ...]]:
    """Returns the values at which each unmapped key agrees with `config`."""
    rope, layers = config.rope_parameters, config.num_hidden_layers
    renormalizes = getattr(config, "norm_topk_prob", True)
    has_experts = hasattr(config, "num_experts_per_tok")
    swa = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
    alternating = [index % 2 == 0 for index in range(layers)]
    return {
        **dict.fromkeys(_AT_ZERO, (0,)),
        **dict.fromkeys(_AT_ZERO_OR_ONE, (0, 1)),
        "attention.causal": (True,),
        "use_parallel_residual": (False,),
        "rope.scaling.attn_factor": (1,),
        "attention.scale": (0, config.head_dim**-0.5),
        "attention.rope_pattern": ([True] * layers,),
        "attention.sliding_window_pattern": (
            (2, alternating) if config.model_type == "gpt_oss" else (1, [False] * layers)
        ),
        **dict.fromkeys(swa, (config.head_dim,)),
        "expert_feed_forward_length": (0, config.intermediate_size),
        "expert_gating_func": (0, _SOFTMAX, *[_SOFTMAX_OF_TOP_K] * renormalizes),
        "expert_weights_norm": (renormalizes,) if has_experts else (False, True),
        "rope.freq_base_swa": (rope["rope_theta"],),
        "rope.scaling.yarn_beta_fast": (32,),
        "rope.scaling.yarn_beta_slow": (1,),
        "rope.scaling.yarn_ext_factor": (-1, 1),
        "rope.scaling.yarn_log_multiplier": (0,),
        "rope.scaling.yarn_truncate": (rope.get("truncate", True),),
        # The converter stores either a multiplier of YaRN's attention factor, or the factor itself.
        "rope.scaling.yarn_attn_factor": (1, 1 + 0.1 * math.log(rope.get("factor", 1))),
    }


def without_unused(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Drops the tensors that do not affect the logits, with a warning."""
    scales = [key for key in tensors if key.endswith(_FOR_ACTIVATIONS)]
    heads = [key for key in tensors if key.startswith(_OTHER_HEADS)]
    if scales:
        warnings.warn(f"scales for activations, such as {scales[0]}, are left out", stacklevel=1)
    if heads:
        warnings.warn(f"{listed(heads)}, for embedding or reranking, is left out", stacklevel=1)
    unused = {*scales, *heads}
    return {key: stored for key, stored in tensors.items() if key not in unused}


def is_identity(key: str, stored: LazyTensor) -> bool:
    """Whether this tensor has no effect: an all-zero bias, or an all-one scale or RoPE factor."""
    if stored.is_packed or not key.endswith((".bias", ".scale", "rope_freqs.weight")):
        return False
    return bool((stored.read() == (0 if key.endswith(".bias") else 1)).all())
