"""Bindings for PyTorch's and our own layers, and the parts that families share."""

from typing import Any

import torch
from torch import nn

from ....backends import primitives as p
from ....backends.primitives import Value
from ....numerics.gates import Gate
from ...modules import PackedEmbedding, PackedExperts, PackedLinear
from ...towers import output_head, tower_names
from ..builder import Builder, UnsupportedError
from ..patches import find_custom_attention
from ..registry import binds

_GATES = {
    "torch.nn.modules.activation.SiLU": Gate("silu"),
    "transformers.activations.SiLUActivation": Gate("silu"),
    "transformers.activations.GELUActivation": Gate("gelu"),
    "transformers.activations.GELUTanh": Gate("gelu_tanh"),
    "transformers.activations.NewGELUActivation": Gate("gelu_tanh"),
    "transformers.activations.ReLUSquaredActivation": Gate("relu2"),
}


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


@binds(_name(nn.Linear))
def linear(b: Builder, m: Any, x: Value) -> Value:
    return b.emit(p.Linear(x, m.weight, m.bias, input_dtype=m.weight.dtype))


@binds(_name(PackedLinear))
def packed_linear(b: Builder, m: Any, x: Value) -> Value:
    return b.emit(p.Linear(x, m.weight, m.bias, m.activation_format, b.dtype))


@binds(_name(nn.Embedding), _name(PackedEmbedding))
def embedding(b: Builder, m: Any) -> Value:
    if m.max_norm is not None:
        raise UnsupportedError("it has a max_norm")
    return b.emit(p.Embed(m.weight))


@binds(_name(PackedExperts))
def packed_experts(b: Builder, m: Any, x: Value, routing: Value) -> Value:
    operands: Any = m.operands()
    return b.emit(p.Moe._make((x, routing, *operands, m.activation_format, b.dtype)))


@binds(_name(nn.Identity), _name(nn.Dropout))
def identity(b: Builder, m: Any, x: Value, size: int | None = None) -> Value:
    return x


def activate(b: Builder, m: Any, x: Value, up: Value | None = None) -> Value:
    """Returns m(x) * up, or m(x), where m is an activation module."""
    try:
        b.check(m)
        gate = _GATES.get(_name(type(m)))
        if type(m) is nn.GELU:
            gate = Gate("gelu" if m.approximate == "none" else "gelu_tanh")
        elif gate == Gate("gelu") and m.act is not nn.functional.gelu:
            gate = None
        if gate is None or gate.is_gated != (up is not None):
            raise UnsupportedError(f"nothing binds {type(m).__name__}")
    except UnsupportedError as error:
        dtype = b.dtype

        def forward(rows: torch.Tensor, factor: Any = 1) -> torch.Tensor:
            return m(rows.to(dtype, copy=True)[:, None])[:, 0] * factor

        return b.call(m, error, forward, x.width, x, *[up] if up else [])
    b.ignore(m)
    return b.emit(p.Activate(x, up, gate))


def check_attention(m: Any, window: int | None) -> None:
    """Raises unless an attention module is causal and stock, and has its mask's window."""
    if not getattr(m, "is_causal", True) or not getattr(m.config, "is_causal", True):
        raise UnsupportedError("its attention is not causal")
    if custom := find_custom_attention(m.config):
        raise UnsupportedError(custom)
    # FlashAttention takes the module's window, and the other implementations take the mask's.
    if getattr(m, "sliding_window", window) != window:
        raise UnsupportedError("its sliding_window is not the configuration's")


def layers_of(b: Builder, m: Any) -> list[Any]:
    """Returns the layers that a trunk runs."""
    layers, count = list(m.layers), m.config.num_hidden_layers
    if not layers[:count]:
        raise UnsupportedError("it has no layers")
    b.ignore(*layers[count:])
    return layers[:count]


def window_by_layer(config: Any, index: int) -> int | None:
    return {"full_attention": None, "sliding_attention": getattr(config, "sliding_window", None)}[
        config.layer_types[index]
    ]


def causal_lm(b: Builder, m: Any) -> Value:
    """Binds a trunk and its head, also in a multimodal class. Any unregistered model gets this."""
    for name in tower_names(m):
        owner, _, own = name.rpartition(".")
        b.ignore(getattr(m.get_submodule(owner), own))
    decoder, head = m.get_decoder(), output_head(m)
    if decoder is m or head is None:
        raise UnsupportedError(f"it is a {type(m).__name__}")
    if output_head(decoder) is head:
        return b.require(decoder, binder=causal_lm)
    return b(head, b.require(decoder))
