"""Converts between a transformers configuration and GGUF's metadata.

Written metadata is read back and compared with the configuration, so any setting that GGUF cannot
express is rejected, even one that this module does not know.
"""

import copy
import math
import warnings
from collections.abc import Collection
from typing import Any

import torch

from ...display import listed
from ...transformers_private import NAME_KEY
from ..checkpoint import LazyTensor
from .architectures.base import ROPE_SCALING, Architecture
from .metadata import MetadataReader, is_float_key

# These settings do not change the logits, or are compared separately.
_WITHOUT_EFFECT = {
    *("dtype", "architectures", "transformers_version", NAME_KEY, "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "head_dim"),
    *("initializer_range", "attention_dropout", "pretraining_tp", "max_window_layers"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise", "rope_parameters"),
    *("model_type", "partial_rotary_factor"),
}
# GGUF files are read without their multi-token prediction layers, and written without them.
_MTP_LAYERS = "num_nextn_predict_layers"
# Beside the float keys, these hold settings that our record has too.
_ALSO_RECORDED = (
    *ROPE_SCALING,
    "rope.scale_linear",
    "expert_group_count",
    "expert_group_used_count",
)
# Other GGUF writers add keys that we do not map. We accept each only at a neutral value, one that
# changes no logit, as listed below. Any other value describes a computation that we would leave
# out, so it is rejected even if llama.cpp ignores it today.
_AT_ANY_VALUE = (
    "tensor_data_layout",
    "attention.layer_norm_epsilon",  # Every supported architecture uses RMSNorm.
    "rope.dimension_sections",  # M-RoPE equals plain RoPE on text.
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",  # Only YaRN uses it, and it is read then.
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


def to_metadata(architecture: Architecture, config: Any) -> dict[str, Any]:
    """Returns GGUF metadata for `config`. Its keys omit the "<architecture>." prefix."""
    values = architecture.to_metadata(config)
    return {key: float(value) if is_float_key(key) else value for key, value in values.items()}


def to_config(
    architecture: Architecture,
    metadata: dict[str, Any],
    tensor_names: Collection[str],
    more: dict[str, Any],
    source: str,
) -> Any:
    """Builds a transformers config from GGUF metadata, plus the extra settings in `more`."""
    from transformers import AutoConfig

    keys = MetadataReader(architecture.name, metadata, source)
    settings = architecture.to_settings(keys, tensor_names)
    try:
        plain: Any = AutoConfig.for_model(architecture.model_type, **copy.deepcopy(settings))
        known = plain.to_dict().keys() - {"model_type"}
        more = {key: value for key, value in more.items() if key in known and key[0] != "_"}
        more |= {_MTP_LAYERS: 0} if _MTP_LAYERS in known else {}
        config = type(plain)(**copy.deepcopy(settings | more))
        if _contradicts(to_metadata(architecture, config), metadata):
            config = type(plain)(**more | settings)
    except Exception as error:  # transformers' validation raises many types.
        raise ValueError(f"transformers cannot take the settings of {source}: {error}") from error
    for key, value in metadata.items():
        if key not in keys.taken and not _is_neutral(architecture, key, value, plain):
            raise keys.refusal(key)
    return config


def _contradicts(recorded: dict[str, Any], metadata: dict[str, Any]) -> bool:
    """Whether another program edited the metadata, so that it differs from the config we saved."""

    def differs(one: Any, other: Any) -> bool:
        if isinstance(one, float) and isinstance(other, float):
            return not math.isclose(one, other, rel_tol=1e-6)
        return bool(one != other)

    keys = [*filter(is_float_key, recorded), *_ALSO_RECORDED]
    return any(differs(recorded.get(key), metadata.get(key)) for key in keys)


def extra_settings(architecture: Architecture, skeleton: Any, source: str) -> dict[str, Any]:
    """Returns the settings that GGUF's keys would lose. Raises if the logits would change."""
    config = skeleton.config
    names = [architecture.tensor_name(name) for name in skeleton.state_dict()]
    try:
        rebuilt = to_config(architecture, to_metadata(architecture, config), names, {}, source)
    except ValueError as error:
        raise ValueError(f"as GGUF, {error}; save a folder instead") from error
    factors = architecture.rope_factors(skeleton)
    is_exact = architecture.has_rope_factors and factors is not None  # They hold any Llama 3 ramp.
    if not is_exact:
        rebuilt.rope_parameters = architecture.with_rope_factors(rebuilt, factors, source)

    own, read_back = config.to_dict(), rebuilt.to_dict()
    free = _WITHOUT_EFFECT | architecture.without_effect(config)
    read_back.setdefault("per_layer_config", {})  # A config has this key only if it uses it.
    changed = [
        key
        for key, value in read_back.items()
        if key not in free and key != _MTP_LAYERS and own.get(key, value) != value
    ]
    changed += ["head_dim"] * (architecture.head_dim(config) != architecture.head_dim(rebuilt))
    if not is_exact and not _has_same_rope(skeleton, rebuilt):
        changed.append("rope_parameters")
    if changed:
        raise ValueError(
            f"GGUF's {architecture.name} cannot express {changed[0]} = {own[changed[0]]!r} of "
            f"{source}; save a folder instead"
        )
    kept = [key for key in free if key in read_back and key[0] != "_"]
    kept += [setting for key, setting in architecture.keys.items() if is_float_key(key)]
    return {key: own[key] for key in sorted(kept) if own.get(key) is not None}


def _has_same_rope(skeleton: Any, other: Any) -> bool:
    """Compares the rotary modules' frequencies and gains, which may differ by layer type."""
    rotary = type(skeleton.model.rotary_emb)
    own, theirs = rotary(skeleton.config), rotary(other)
    if own.rope_type != theirs.rope_type:
        return False
    gains = [name for name in vars(own) if name.endswith("attention_scaling")]
    return all(
        math.isclose(getattr(own, name), getattr(theirs, name), rel_tol=1e-6) for name in gains
    ) and all(
        a.shape == b.shape and torch.allclose(a, b, atol=0)
        for a, b in zip(own.buffers(), theirs.buffers(), strict=True)
    )


def _is_neutral(architecture: Architecture, key: str, value: Any, config: Any) -> bool:
    """Whether a metadata key that was not used to build `config` agrees with it."""
    rope, is_sliding = architecture.rope(config), config.model_type == "gpt_oss"
    if key in _AT_ANY_VALUE or f"{key.partition('.')[0]}." in _AT_ANY_VALUE:
        return True
    if key.startswith("rope.scaling.yarn_") and rope["rope_type"] != "yarn":
        return True
    if key.endswith("_swa") and not is_sliding:
        return True
    if key == "attention.sliding_window":
        return isinstance(value, int) and (value == 0 or value >= config.max_position_embeddings)
    allowed = _neutral_values(architecture, config).get(key, ())
    if isinstance(value, float):
        return any(math.isclose(value, a, rel_tol=1e-6) for a in allowed if not isinstance(a, list))
    return value in allowed


def _neutral_values(architecture: Architecture, config: Any) -> dict[str, tuple[Any, ...]]:
    """Returns the values at which each unmapped key agrees with `config`."""
    rope, size = architecture.rope(config), architecture.head_dim(config)
    layers = config.num_hidden_layers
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
        "attention.scale": (0, size**-0.5),
        "attention.rope_pattern": ([True] * layers,),
        "attention.sliding_window_pattern": (
            (2, alternating) if config.model_type == "gpt_oss" else (1, [False] * layers)
        ),
        **dict.fromkeys(swa, (size,)),
        "expert_feed_forward_length": (0, getattr(config, "intermediate_size", 0)),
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
    """Whether this tensor has no effect: an all-zero bias, or an all-one scale."""
    if stored.is_packed or not key.endswith((".bias", ".scale")):
        return False
    return bool((stored.read() == (0 if key.endswith(".bias") else 1)).all())
