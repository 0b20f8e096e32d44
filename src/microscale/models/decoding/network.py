"""A model of the common family as the lean decoder sees it. It shares the model's own weights.

Each setting is read from the place where the model's forward pass reads it, which is mostly a
module's attribute and not the configuration.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .patches import find_patch

NO_WINDOW = 1 << 40


class _UnsupportedError(Exception):
    """Its text completes "the decoder is transformers, because"."""


@dataclass(frozen=True)
class Description:
    """How an architecture differs from Llama. Biases show in its modules."""

    feed_forward: str = "mlp"
    router: str = "gate"
    has_qk_norm: bool = False
    reads_norm_topk_prob: bool = False  # the other routers always renormalize
    # The sliding window of the attention mask, from the configuration and the layer's index.
    window: Callable[[Any, int], int | None] = lambda config, index: None
    # More of Network's fields, from the model and its layers.
    settings: Callable[[Any, list[Any]], dict[str, Any]] = lambda model, layers: {}


def _by_layer(config: Any, index: int) -> int | None:
    return config.sliding_window if config.layer_types[index] == "sliding_attention" else None


def _by_model(config: Any, index: int) -> int | None:
    return config.sliding_window


def _olmoe_settings(model: Any, layers: list[Any]) -> dict[str, Any]:
    clip = _shared("clip_qkv", (layer.self_attn.config.clip_qkv for layer in layers))
    if clip is not None and clip <= 0:
        raise _UnsupportedError(f"its clip_qkv is {clip}")
    return {"clip": clip}


def _granite_settings(model: Any, layers: list[Any]) -> dict[str, Any]:
    gains = (_number(layer, "residual_multiplier") for layer in layers)
    return {
        "embedding_gain": _number(model.model, "embedding_multiplier"),
        "block_gain": _shared("residual_multiplier", gains),
        "logit_divisor": _number(model.config, "logits_scaling"),
    }


DESCRIPTIONS = {
    "llama": Description(),
    "qwen2": Description(window=_by_layer),
    "qwen3": Description(has_qk_norm=True, window=_by_layer),
    "qwen3_moe": Description(has_qk_norm=True, reads_norm_topk_prob=True, window=_by_model),
    "mixtral": Description(window=_by_model),
    "olmoe": Description(has_qk_norm=True, reads_norm_topk_prob=True, settings=_olmoe_settings),
    "granitemoe": Description("block_sparse_moe", "router", settings=_granite_settings),
}


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        """In float32, over each run of as many values as the weight has."""
        runs = x.float().unflatten(-1, (-1, len(self.weight)))
        normed = runs * runs.square().mean(-1, keepdim=True).add_(self.epsilon).rsqrt_()
        return normed.mul_(self.weight).flatten(-2)


class Attention(NamedTuple):
    norm: Norm
    projections: tuple[nn.Linear, nn.Linear, nn.Linear, nn.Linear]  # q, k, v and o
    query_norm: Norm | None
    key_norm: Norm | None
    scale: float
    window: int


class Mlp(NamedTuple):
    norm: Norm
    projections: tuple[nn.Linear, nn.Linear, nn.Linear]  # gate, up and down
    activation: nn.Module


class ExpertsBlock(NamedTuple):
    norm: Norm
    router: Tensor
    top_k: int
    renormalizes: bool
    experts: nn.Module


@dataclass(frozen=True)
class Network:
    embedding: nn.Embedding
    layers: list[tuple[Attention, Mlp | ExpertsBlock]]
    norm: Norm
    head: nn.Linear
    rotary: Any
    key_heads: int
    head_size: int
    embedding_gain: float = 1.0
    block_gain: float = 1.0
    logit_divisor: float = 1.0
    clip: float | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.norm.weight.dtype

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device


def why_not_lean(model: Any) -> str | None:
    """What keeps this model on its own forward pass, if anything."""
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
    """For a model that `why_not_lean` has nothing against."""
    body, description = model.model, DESCRIPTIONS[model.config.model_type]
    modules = list(body.layers)[: body.config.num_hidden_layers]
    if not modules:
        raise _UnsupportedError("it has no layers")
    layers = [
        (_attention(layer, index, description, body.config), _feed_forward(layer, description))
        for index, layer in enumerate(modules)
    ]
    head_size = _shared("head_dim", (layer.self_attn.head_dim for layer in modules))
    widths = (part.weight.shape[0] for block, _ in layers for part in block.projections[1:3])
    _shared("top_k", (block.top_k for _, block in layers if isinstance(block, ExpertsBlock)))
    if 2 * len(body.rotary_emb.inv_freq) != head_size:
        raise _UnsupportedError("it rotates only a part of each head")
    return Network(
        body.embed_tokens,
        layers,
        _norm(body.norm),
        _linear(model.lm_head),
        body.rotary_emb,
        _shared("KV heads", widths) // head_size,
        head_size,
        **description.settings(model, modules),
    )


def _shared(name: str, values: Iterable[Any]) -> Any:
    """A setting that the lean decoder has only once for all layers."""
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


def _norm(module: Any) -> Norm:
    return Norm(module.weight.detach(), _number(module, "variance_epsilon"))


def _attention(layer: Any, index: int, description: Description, config: Any) -> Attention:
    own, window = layer.self_attn, description.window(config, index)
    if not own.is_causal or not getattr(config, "is_causal", True):
        raise _UnsupportedError("its attention is not causal")
    # FlashAttention takes the module's window, and the other implementations take the mask's.
    if getattr(own, "sliding_window", window) != window:
        raise _UnsupportedError("a layer's sliding_window is not the configuration's")
    return Attention(
        _norm(layer.input_layernorm),
        (_linear(own.q_proj), _linear(own.k_proj), _linear(own.v_proj), _linear(own.o_proj)),
        _norm(own.q_norm) if description.has_qk_norm else None,
        _norm(own.k_norm) if description.has_qk_norm else None,
        _number(own, "scaling"),
        window or NO_WINDOW,
    )


def _feed_forward(layer: Any, description: Description) -> Mlp | ExpertsBlock:
    own, norm = getattr(layer, description.feed_forward), _norm(layer.post_attention_layernorm)
    if not hasattr(own, "experts"):
        return Mlp(norm, (own.gate_proj, own.up_proj, own.down_proj), own.act_fn)
    router = getattr(own, description.router)
    renormalizes = not description.reads_norm_topk_prob or bool(router.norm_topk_prob)
    return ExpertsBlock(norm, router.weight.detach(), router.top_k, renormalizes, own.experts)
