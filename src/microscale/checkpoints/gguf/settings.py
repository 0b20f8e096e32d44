"""Between a transformers configuration and GGUF's metadata.

What goes out is read back and compared, so a setting that GGUF cannot express is refused whether
or not anyone thought of it.
"""

import math
from collections.abc import Collection
from typing import Any

import torch

from ...transformers_private import NAME_KEY
from .architectures import Architecture
from .neutral import is_neutral

# Settings that do not change the logits, or that show in others.
_WITHOUT_EFFECT = {
    *("dtype", "architectures", "transformers_version", NAME_KEY, "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "head_dim"),
    *("initializer_range", "attention_dropout", "pretraining_tp", "max_window_layers"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise", "rope_parameters"),
}
_HEAD_SIZES = ("attention.key_length", "attention.value_length", "rope.dimension_count")
_SCALING = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_ZERO_IS_UNSET = (
    *("attention.scale", "embedding_scale", "residual_scale"),
    *("feed_forward_length", "expert_feed_forward_length", "rope.scaling.original_context_length"),
)


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def _is_real(key: str) -> bool:
    """Whether llama.cpp wants a float under this key, and not an integer."""
    return key.endswith(("epsilon", "scale", "freq_base", "factor", "scale_linear"))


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

    keys = _Keys(architecture.name, metadata, source)
    heads = keys.take("attention.head_count")
    size = keys.take(_HEAD_SIZES[0], keys.take("embedding_length") // heads)
    if any(keys.take(key, size) != size for key in _HEAD_SIZES[1:]):
        raise ValueError(f"{source} has keys, values and rotations of different sizes")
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
    except Exception as error:  # transformers checks settings in many ways
        raise ValueError(f"transformers cannot take the settings of {source}: {error}") from error
    for key, value in keys.untaken():
        if not is_neutral(key, value, plain):
            raise ValueError(
                f"{source} sets {architecture.name}.{key}, which microscale cannot map"
            )
    return config


def _contradicts(recorded: dict[str, Any], metadata: dict[str, Any]) -> bool:
    """Whether another program has changed the keys since our record refined them."""

    def differs(one: Any, other: Any) -> bool:
        if isinstance(one, float) and isinstance(other, float):
            return not math.isclose(one, other, rel_tol=1e-6)
        return bool(one != other)

    keys = [*filter(_is_real, recorded), *_SCALING, "rope.scale_linear"]
    return any(differs(recorded.get(key), metadata.get(key)) for key in keys)


class _Keys:
    """A file's keys, as llama.cpp reads them. Remembers which were taken."""

    def __init__(self, prefix: str, metadata: dict[str, Any], source: str) -> None:
        self.source, self._prefix, self._metadata = source, prefix, metadata
        self._taken: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self._taken.add(key)
        value = self._metadata.get(key, default)
        is_per_layer = isinstance(value, list) and len(value) == self._metadata.get("block_count")
        return value[0] if is_per_layer and len(set(value)) == 1 else value

    def take(self, key: str, default: float | None = None) -> Any:
        """A positive number."""
        value = self.get(key, default)
        if value == 0 and key in _ZERO_IS_UNSET and default is not None:
            value = default
        kind = int | float if _is_real(key) else int
        if not isinstance(value, kind) or not 0 < value < math.inf:
            raise ValueError(f"{self.source} needs a positive {self._prefix}.{key}, not {value!r}")
        return float(value) if _is_real(key) else value

    def untaken(self) -> list[tuple[str, Any]]:
        return [(key, value) for key, value in self._metadata.items() if key not in self._taken]


def _defaults(architecture: Architecture, keys: _Keys, heads: int, size: int) -> dict[str, float]:
    """What llama.cpp takes for a key that is not set."""
    defaults = {"attention.head_count_kv": heads, "attention.scale": size**-0.5}
    defaults |= {"embedding_scale": 1.0, "residual_scale": 1.0}
    dense, sparse = "feed_forward_length", "expert_feed_forward_length"
    if sparse in architecture.keys and keys.get(sparse):
        defaults[dense] = keys.take(sparse)  # no layer has a dense MLP
    elif architecture.name == "qwen3moe":
        defaults[sparse] = keys.take(dense) // keys.take("expert_used_count")
    return defaults


def _rope(architecture: Architecture, keys: _Keys) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base", 10000.0)}
    scaling = keys.get("rope.scaling.type")
    if scaling not in (None, "none", "linear", "yarn"):
        raise ValueError(
            f"{keys.source} has the rope scaling {scaling!r}, which microscale cannot map"
        )
    # The oldest files have the second key, and no type.
    factors = [
        key for key in ("rope.scaling.factor", "rope.scale_linear") if keys.get(key) is not None
    ]
    if scaling == "none" or not factors or keys.get(factors[0]) in ((0,) if scaling else (0, 1)):
        return rope
    rope |= {"rope_type": scaling or "linear", "factor": keys.take(factors[0])}
    if scaling == "yarn":
        original = keys.take("rope.scaling.original_context_length", keys.take("context_length"))
        rope["original_max_position_embeddings"] = original
        if architecture.model_type == "gpt_oss":
            rope["truncate"] = keys.get("rope.scaling.yarn_truncate") is True
    return rope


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
    is_tensor = architecture.has_rope_factors and config.rope_parameters["rope_type"] == "llama3"
    if not is_tensor and not _rotate_alike(skeleton, rebuilt):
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
