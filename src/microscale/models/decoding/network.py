"""Reads a Llama-like model into the fast decoder's blocks, which share the model's weights.

Each setting is read from where the model's forward pass reads it. That is usually a module's
attribute, and not the configuration.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...backends.interface import AttentionBlock, MlpBlock, MoeBlock, RmsNorm
from .patches import find_patch

NO_WINDOW = 1 << 40
_NO_NORM = RmsNorm(None, 0.0)


class _UnsupportedError(Exception):
    """The fast decoder cannot run the model. The message is the reason, shown after "because"."""


@dataclass(frozen=True)
class Description:
    """How an architecture differs from Llama. Biases are read from the modules."""

    feed_forward: str = "mlp"
    router: str = "gate"
    has_qk_norm: bool = False
    has_clip_qkv: bool = False
    reads_norm_topk_prob: bool = False  # If false, the router always renormalizes.
    # Returns the attention mask's sliding window, given the configuration and the layer's index.
    window: Callable[[Any, int], int | None] = lambda config, index: None
    # Returns further fields of Network, given the model and its layers.
    settings: Callable[[Any, list[Any]], dict[str, Any]] = lambda model, layers: {}


def _by_layer(config: Any, index: int) -> int | None:
    return config.sliding_window if config.layer_types[index] == "sliding_attention" else None


def _by_model(config: Any, index: int) -> int | None:
    return config.sliding_window


def _clip_qkv(layers: list[Any]) -> float:
    clip = _shared("clip_qkv", (layer.self_attn.config.clip_qkv for layer in layers))
    if clip is not None and clip <= 0:
        raise _UnsupportedError(f"its clip_qkv is {clip}")
    return float(clip or 0)


def _granite_settings(model: Any, layers: list[Any]) -> dict[str, Any]:
    multipliers = (_number(layer, "residual_multiplier") for layer in layers)
    return {
        "embedding_multiplier": _number(model.model, "embedding_multiplier"),
        "residual_multiplier": _shared("residual_multiplier", multipliers),
        "logit_divisor": _number(model.config, "logits_scaling"),
    }


DESCRIPTIONS = {
    "llama": Description(),
    "qwen2": Description(window=_by_layer),
    "qwen3": Description(has_qk_norm=True, window=_by_layer),
    "qwen3_moe": Description(has_qk_norm=True, reads_norm_topk_prob=True, window=_by_model),
    "mixtral": Description(window=_by_model),
    "olmoe": Description(has_qk_norm=True, reads_norm_topk_prob=True, has_clip_qkv=True),
    "granitemoe": Description("block_sparse_moe", "router", settings=_granite_settings),
}


@dataclass(frozen=True)
class Network:
    embedding: nn.Embedding
    layers: list[tuple[AttentionBlock, MlpBlock | MoeBlock]]
    norm: RmsNorm
    head: nn.Linear
    rotary: Any
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logit_divisor: float = 1.0


def fallback_reason(model: Any) -> str | None:
    """Returns the reason why the fast decoder cannot run this model, or None if it can."""
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    if model_type not in DESCRIPTIONS:
        return f"the lean decoder does not cover {model_type}"
    if hasattr(model, "peft_config"):
        return "adapters are attached"
    home = f"transformers.models.{model_type}."
    if not type(model).__module__.startswith(home) or not hasattr(model, "lm_head"):
        return f"it is a {type(model).__name__}"
    if patch := find_patch(model):
        return patch
    if len({(p.device, p.dtype) for p in model.parameters()}) > 1:
        return "its weights differ in device or dtype"
    try:
        describe(model)
    except AttributeError:
        return "some of its modules are replaced"
    except _UnsupportedError as error:
        return str(error)
    return None


def describe(model: Any) -> Network:
    """Reads the blocks of a model for which `fallback_reason` returns None."""
    body, description = model.model, DESCRIPTIONS[model.config.model_type]
    modules = list(body.layers)[: body.config.num_hidden_layers]
    if not modules:
        raise _UnsupportedError("it has no layers")
    clip = _clip_qkv(modules) if description.has_clip_qkv else 0.0
    layers = [
        (_attention(layer, i, description, body.config, clip), _feed_forward(layer, description))
        for i, layer in enumerate(modules)
    ]
    head_dim = _shared("head_dim", (layer.self_attn.head_dim for layer in modules))
    widths = (part.weight.shape[0] for block, _ in layers for part in (block.k_proj, block.v_proj))
    _shared("top_k", (block.top_k for _, block in layers if isinstance(block, MoeBlock)))
    if 2 * len(body.rotary_emb.inv_freq) != head_dim:
        raise _UnsupportedError("it rotates only a part of each head")
    return Network(
        body.embed_tokens,
        layers,
        _norm(body.norm),
        _linear(model.lm_head),
        body.rotary_emb,
        _shared("KV heads", widths) // head_dim,
        head_dim,
        body.norm.weight.dtype,
        body.norm.weight.device,
        **description.settings(model, modules),
    )


def _shared(name: str, values: Iterable[Any]) -> Any:
    """Returns a setting that the fast decoder needs to be the same in every layer."""
    first, *others = list(values) or [None]
    if any(other != first for other in others):
        raise _UnsupportedError(f"its layers differ in {name}")
    return first


def _number(holder: Any, name: str) -> float:
    value = getattr(holder, name)
    if not isinstance(value, int | float):
        raise _UnsupportedError(f"its {name} is a {type(value).__name__}")
    return float(value)


def _linear(module: Any) -> nn.Linear:
    if not isinstance(module, nn.Linear):
        raise _UnsupportedError(f"one of its projections is a {type(module).__name__}")
    return module


def _norm(module: Any) -> RmsNorm:
    return RmsNorm(module.weight.detach(), _number(module, "variance_epsilon"))


def _attention(
    layer: Any, index: int, description: Description, config: Any, clip: float
) -> AttentionBlock:
    module, window = layer.self_attn, description.window(config, index)
    if not module.is_causal or not getattr(config, "is_causal", True):
        raise _UnsupportedError("its attention is not causal")
    # FlashAttention takes the module's window, and the other implementations take the mask's.
    if getattr(module, "sliding_window", window) != window:
        raise _UnsupportedError("a layer's sliding_window is not the configuration's")
    return AttentionBlock(
        _norm(layer.input_layernorm),
        _linear(module.q_proj),
        _linear(module.k_proj),
        _linear(module.v_proj),
        _linear(module.o_proj),
        _norm(module.q_norm) if description.has_qk_norm else _NO_NORM,
        _norm(module.k_norm) if description.has_qk_norm else _NO_NORM,
        _number(module, "scaling"),
        clip,
        window or NO_WINDOW,
    )


def _feed_forward(layer: Any, description: Description) -> MlpBlock | MoeBlock:
    module, norm = getattr(layer, description.feed_forward), _norm(layer.post_attention_layernorm)
    if not hasattr(module, "experts"):
        return MlpBlock(norm, module.gate_proj, module.up_proj, module.down_proj, module.act_fn)
    router = getattr(module, description.router)
    renormalizes = not description.reads_norm_topk_prob or bool(router.norm_topk_prob)
    return MoeBlock(norm, router.weight.detach(), router.top_k, renormalizes, module.experts)
