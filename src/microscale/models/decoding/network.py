"""A model of the common family as the lean decoder sees it. It shares the model's own weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..distributed import DistributedExperts
from ..modules import PackedLinear

NO_WINDOW = 1 << 40


@dataclass(frozen=True)
class Description:
    """How an architecture differs from Llama. Biases and norms of heads show in its modules."""

    feed_forward: str = "mlp"
    router: str = "gate"
    # How many positions a token sees, from the configuration and the attention module.
    window: Callable[[Any, Any], int | None] = lambda config, attention: None
    settings: dict[str, str] = field(default_factory=dict)  # Network's fields, to the config's


def _by_layer(config: Any, attention: Any) -> int | None:
    return attention.sliding_window


def _by_model(config: Any, attention: Any) -> int | None:
    return config.sliding_window


DESCRIPTIONS = {
    "llama": Description(),
    "qwen2": Description(window=_by_layer),
    "qwen3": Description(window=_by_layer),
    "qwen3_moe": Description(window=_by_model),
    "mixtral": Description(window=_by_model),
    "olmoe": Description(settings={"clip": "clip_qkv"}),
    "granitemoe": Description(
        "block_sparse_moe",
        "router",
        settings={
            "embedding_gain": "embedding_multiplier",
            "block_gain": "residual_multiplier",
            "logit_divisor": "logits_scaling",
        },
    ),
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
    rotary: nn.Module
    config: Any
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
    home, registry = f"transformers.models.{model_type}.", vars(nn.modules.module)
    if not type(model).__module__.startswith(home) or not hasattr(model, "lm_head"):
        return f"it is a {type(model).__name__}"
    if registry["_global_forward_hooks"] or registry["_global_forward_pre_hooks"]:
        return "hooks are attached"
    ordinary = (nn.Linear, nn.Embedding, nn.ModuleList, nn.SiLU, nn.Tanh, nn.ReLU, nn.Sigmoid)
    families = (
        home,
        "transformers.activations",
        PackedLinear.__module__,
        DistributedExperts.__module__,
    )
    for name, module in model.named_modules():
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        if "forward" in vars(module) or not all(map(_only_records, hooks)):
            return "hooks are attached"
        if type(module) not in ordinary and not type(module).__module__.startswith(families):
            return f"{name} is a {type(module).__name__}"
        if not str(type(module).forward.__module__).startswith(
            ("torch.", "transformers.", *families)
        ):
            return f"{type(module).__name__}.forward is replaced"
    if len({(p.device, p.dtype) for p in model.parameters()}) > 1:
        return "its weights differ in device or dtype"
    if model.config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        return "it rotates only a part of each head"
    if not getattr(model.config, "is_causal", True):
        return "its attention is not causal"
    try:
        blocks = [block for _, block in describe(model).layers if isinstance(block, ExpertsBlock)]
    except AttributeError:
        return "some of its modules are replaced"
    return "its layers differ in top_k" if len({block.top_k for block in blocks}) > 1 else None


def _only_records(hook: Any) -> bool:
    """transformers leaves hooks of its own behind, once it has been asked for hidden states."""
    return str(getattr(hook, "__module__", "")).startswith("transformers.utils.")


def describe(model: Any) -> Network:
    config, body = model.config, model.model
    description = DESCRIPTIONS[config.model_type]
    layers = [
        (_attention(layer, description, config), _feed_forward(layer, description))
        for layer in body.layers[: config.num_hidden_layers]
    ]
    first = body.layers[0].self_attn
    return Network(
        body.embed_tokens,
        layers,
        _norm(body.norm),
        model.lm_head,
        body.rotary_emb,
        config,
        first.k_proj.out_features // first.head_dim,
        first.head_dim,
        **{name: getattr(config, setting) for name, setting in description.settings.items()},
    )


def _norm(module: Any) -> Norm:
    return Norm(module.weight.detach(), float(module.variance_epsilon))


def _attention(layer: Any, description: Description, config: Any) -> Attention:
    own = layer.self_attn
    return Attention(
        _norm(layer.input_layernorm),
        (own.q_proj, own.k_proj, own.v_proj, own.o_proj),
        _norm(own.q_norm) if hasattr(own, "q_norm") else None,
        _norm(own.k_norm) if hasattr(own, "k_norm") else None,
        float(own.scaling),
        description.window(config, own) or NO_WINDOW,
    )


def _feed_forward(layer: Any, description: Description) -> Mlp | ExpertsBlock:
    own, norm = getattr(layer, description.feed_forward), _norm(layer.post_attention_layernorm)
    if not hasattr(own, "experts"):
        return Mlp(norm, (own.gate_proj, own.up_proj, own.down_proj), own.act_fn)
    router = getattr(own, description.router)
    renormalizes = bool(getattr(router, "norm_topk_prob", True))
    return ExpertsBlock(norm, router.weight.detach(), router.top_k, renormalizes, own.experts)
