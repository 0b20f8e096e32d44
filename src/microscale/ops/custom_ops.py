"""Decides when a call needs PyTorch's dispatcher, and flattens quantized operands for it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import find_layout
from ..backends.interface import Operand
from ..formats import FORMATS
from ..tensor import QuantizedTensor, from_storage, storage
from ..torch_private import has_forward_gradients, is_recording

# A custom operator takes an operand as its data, scales, global scale, encoding and shape. The
# encoding is "format" or "format:layout", and is empty for plain floats.
Flat = tuple[Tensor, Tensor | None, Tensor | None, str, list[int]]
FLAT_LENGTH = 5

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def flat_schema(name: str) -> str:
    return (
        f"Tensor {name}, Tensor? {name}_scales, Tensor? {name}_global_scale, "
        f"str {name}_encoding, SymInt[] {name}_shape"
    )


def flatten(x: Operand) -> Flat:
    if isinstance(x, Tensor):
        return x, None, None, "", list(x.shape)
    own = storage(x)
    encoding = own.format.name if own.layout is None else f"{own.format.name}:{own.layout.name}"
    return own.codes, own.scales, own.global_scale, encoding, list(own.shape)


def unflatten(arguments: Sequence[Any], count: int) -> list[Any]:
    """Rebuilds the first `count` operands of an operator's arguments, and keeps the rest."""
    operands = []
    for first in range(0, count * FLAT_LENGTH, FLAT_LENGTH):
        data, scales, global_scale, encoding, shape = arguments[first : first + FLAT_LENGTH]
        if encoding:
            name, _, layout = encoding.partition(":")
            layout = find_layout(layout) if layout else None
            data = from_storage(FORMATS[name], shape, data, scales, global_scale, layout)
        operands.append(data)
    return [*operands, *arguments[count * FLAT_LENGTH :]]


def is_traced(*operands: Operand | None) -> bool:
    """Whether the call is being compiled or traced, or has a meta tensor or a tensor subclass."""
    if torch.compiler.is_compiling():
        return True
    for operand in operands:
        if operand is not None:
            tensor = storage(operand).codes if isinstance(operand, QuantizedTensor) else operand
            if type(tensor) not in _PLAIN_TYPES or tensor.is_meta:
                return True
    return is_recording()


def needs_gradient(*operands: Operand | None) -> bool:
    if has_forward_gradients():  # A custom operator would drop the tangents without an error.
        raise NotImplementedError("microscale's matmuls have no forward-mode gradients")
    if torch.is_grad_enabled():
        for operand in operands:
            if operand is not None and getattr(operand, "requires_grad", False):
                return True
    return False


def save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Keeps an operator's arguments for its backward pass; `saved_arguments` gives them back."""
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))
    ctx.constants = [None if isinstance(value, Tensor) else value for value in inputs]


def saved_arguments(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
    return [constant if tensor is None else tensor for tensor, constant in pairs]
