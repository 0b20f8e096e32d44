"""Between a transformers configuration and GGUF's metadata.

What goes out is read back and compared, so a setting that GGUF cannot express is refused whether
or not anyone thought of it.
"""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from .architectures import Architecture

ROPE_FACTORS = "rope_freqs.weight"

# Settings that do not change the logits, or that show in others.
_WITHOUT_EFFECT = {
    *("dtype", "architectures", "transformers_version", "_name_or_path", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "head_dim"),
    *("initializer_range", "attention_dropout", "pretraining_tp", "max_window_layers"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise", "rope_parameters"),
}
# Keys that other writers add, with the values at which they change nothing.
_NEUTRAL = {
    "attention.causal": (True,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_gating_func": (1,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "rope.scaling.attn_factor": (1.0,),
    "rope.scaling.finetuned": (False, True),
    "rope.scaling.yarn_beta_fast": (32.0,),
    "rope.scaling.yarn_beta_slow": (1.0,),
}
_HEAD_SIZES = ("attention.key_length", "attention.value_length", "rope.dimension_count")
_SCALING = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_LLAMA3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def _is_real(key: str) -> bool:
    """Whether llama.cpp wants a float under this key, and not an integer."""
    return key.endswith(("epsilon", "scale", "freq_base", "factor"))


def to_metadata(architecture: Architecture, config: Any) -> dict[str, Any]:
    """Keys without the architecture's name before them."""
    values = {key: getattr(config, setting) for key, setting in architecture.keys.items()}
    if architecture.any_head_size:
        values |= dict.fromkeys(_HEAD_SIZES, head_size(config))
    rope = config.rope_parameters
    values |= {"vocab_size": config.vocab_size, "rope.freq_base": rope["rope_theta"]}
    if rope["rope_type"] in ("linear", "yarn"):
        values |= {key: rope[name] for key, name in _SCALING.items() if rope.get(name)}
    return {key: float(value) if _is_real(key) else value for key, value in values.items()}


def to_config(
    architecture: Architecture,
    metadata: dict[str, Any],
    tensor_names: Collection[str],
    more: dict[str, Any],
    source: str,
) -> Any:
    """`metadata` is as `to_metadata` gives it, and `more` holds settings known in other ways."""
    from transformers import AutoConfig

    left = dict(metadata)

    def number(key: str, default: float | None = None) -> Any:
        value = left.pop(key, default)
        kind = int | float if _is_real(key) else int
        if not isinstance(value, kind) or not 0 < value < math.inf:
            raise ValueError(f"{source} needs a positive {architecture.name}.{key}, not {value!r}")
        return float(value) if _is_real(key) else value

    left.setdefault("attention.head_count_kv", left.get("attention.head_count"))
    settings = {setting: number(key) for key, setting in architecture.keys.items()}
    settings |= architecture.implied | {"vocab_size": number("vocab_size")}
    settings |= {name: f"blk.0.{t}" in tensor_names for name, t in architecture.optional.items()}
    size = number(_HEAD_SIZES[0], settings["hidden_size"] // settings["num_attention_heads"])
    settings["head_dim"] = size
    if any(number(key, size) != size for key in _HEAD_SIZES[1:]):
        raise ValueError(f"{source} has keys, values and rotations of different sizes")

    rope = {"rope_type": "default", "rope_theta": number("rope.freq_base", 10000.0)}
    scaling = left.pop("rope.scaling.type", "none")
    if scaling in ("linear", "yarn"):
        rope |= {"rope_type": scaling, "factor": number("rope.scaling.factor")}
        original = number("rope.scaling.original_context_length", metadata["context_length"])
        rope |= {"original_max_position_embeddings": original} if scaling == "yarn" else {}
        rope |= {"truncate": False} if architecture.model_type == "gpt_oss" else {}
    elif scaling != "none":
        raise ValueError(f"{source} has the rope scaling {scaling!r}, which microscale cannot map")
    if unknown := [key for key, value in left.items() if value not in _NEUTRAL.get(key, ())]:
        raise ValueError(
            f"{source} sets {architecture.name}.{unknown[0]}, which microscale cannot map"
        )
    try:
        config: Any = AutoConfig.for_model(
            architecture.model_type, **settings, rope_parameters=rope
        )
        known = config.to_dict()
        more = {key: value for key, value in more.items() if key in known and key[0] != "_"}
        return type(config)(**settings | {"rope_parameters": rope} | more)
    except Exception as error:  # transformers checks settings in many ways
        raise ValueError(f"transformers cannot take the settings of {source}: {error}") from error


def unexpressed(architecture: Architecture, skeleton: Any, source: str) -> dict[str, Any]:
    """The settings that the metadata would lose. Refuses if that would change the logits."""
    config = skeleton.config
    names = [architecture.tensor_name(name) for name in skeleton.state_dict()]
    rebuilt = to_config(architecture, to_metadata(architecture, config), names, {}, source)
    own, read_back = config.to_dict(), rebuilt.to_dict()
    changed = [
        key
        for key, value in read_back.items()
        if key not in _WITHOUT_EFFECT and own.get(key, value) != value
    ]
    changed += ["head_dim"] * (head_size(config) != head_size(rebuilt))
    if rope_factors(architecture, skeleton) is None and not _rotate_alike(skeleton, rebuilt):
        changed.append("rope_parameters")
    if changed:
        raise ValueError(
            f"GGUF's {architecture.name} cannot express {changed[0]} = {own[changed[0]]!r} of "
            f"{source}; save a folder instead"
        )
    kept = [key for key in _WITHOUT_EFFECT if key in read_back and key[0] != "_"]
    kept += [setting for key, setting in architecture.keys.items() if _is_real(key)]
    return {key: own[key] for key in sorted(kept) if own.get(key) is not None}


def _rotary(skeleton: Any, config: Any) -> Any:
    return type(skeleton.model.rotary_emb)(config)


def _rotate_alike(skeleton: Any, other: Any) -> bool:
    if skeleton.config.rope_parameters["rope_type"] != other.rope_parameters["rope_type"]:
        return False
    own, theirs = _rotary(skeleton, skeleton.config), _rotary(skeleton, other)
    same_gain = math.isclose(own.attention_scaling, theirs.attention_scaling, rel_tol=1e-6)
    same_size = own.inv_freq.shape == theirs.inv_freq.shape
    return same_gain and same_size and torch.allclose(own.inv_freq, theirs.inv_freq, atol=0)


def rope_factors(architecture: Architecture, skeleton: Any) -> Tensor | None:
    """Llama 3's scaling, which GGUF keeps as a tensor: what each frequency is divided by."""
    rope, size = skeleton.config.rope_parameters, head_size(skeleton.config)
    if rope["rope_type"] != "llama3" or architecture.name != "llama":
        return None
    plain = rope["rope_theta"] ** -(torch.arange(0, size, 2, dtype=torch.float64) / size)
    factors: Tensor = (plain / _rotary(skeleton, skeleton.config).inv_freq).float()
    return factors


def llama3_rope(metadata: dict[str, Any], factors: Tensor) -> dict[str, Any]:
    """The parameters of Meta's own models. The caller checks that they give these factors."""
    theta, factor = metadata.get("rope.freq_base", 10000.0), round(float(factors.max()), 3)
    return {"rope_type": "llama3", "rope_theta": theta, "factor": factor, **_LLAMA3}
