"""When a call must go through PyTorch's dispatcher, and how quantized operands cross it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..arguments import FLOAT_DTYPES
from ..backends import find_layout
from ..backends.interface import Operand
from ..formats import FORMATS
from ..tensor import (
    QuantizedTensor,
    from_storage,
    storage,
)
from ..torch_private import has_forward_gradients, is_recording

# Data, scales, global scale, "format" or "format:layout" ("" for plain floats), and shape.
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
    """`arguments`, with the `count` flattened operands that it starts with put together again."""
    operands = []
    for first in range(0, count * FLAT_LENGTH, FLAT_LENGTH):
        data, scales, global_scale, encoding, shape = arguments[first : first + FLAT_LENGTH]
        if encoding:
            name, _, layout = encoding.partition(":")
            data = from_storage(
                FORMATS[name],
                shape,
                data,
                scales,
                global_scale,
                find_layout(layout) if layout else None,
            )
        operands.append(data)
    return [*operands, *arguments[count * FLAT_LENGTH :]]


def is_traced(*operands: Operand | None) -> bool:
    """Whether the operands may have no memory behind them, or something is recording the call."""
    if torch.compiler.is_compiling():
        return True
    for operand in operands:
        tensor = storage(operand).codes if isinstance(operand, QuantizedTensor) else operand
        if tensor is not None and (type(tensor) not in _PLAIN_TYPES or tensor.is_meta):
            return True
    return is_recording()


def is_routine(x: Any, w: Any) -> bool:
    """Whether this is decoding's call: floats by a matrix that fits them, on the CPU, unrecorded.

    Such a call skips the checks that explain what is wrong with the others. Between products the
    interpreter's caches are cold, and those checks add up over a small model's token.
    """
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and type(w) is QuantizedTensor
        and type(storage(w).codes) is Tensor
        and x.is_cpu
        and storage(w).codes.is_cpu
        and x.dtype in FLOAT_DTYPES
        and x.layout is torch.strided
        and not x.requires_grad
        and len(storage(w).shape) == 2
        and x.ndim > 0
        and x.size(-1) == storage(w).shape[-1]
        and not has_forward_gradients()
        and not is_recording()
    )


def needs_gradient(*operands: Operand | None) -> bool:
    if has_forward_gradients():  # custom operators would drop the tangents in silence
        raise NotImplementedError("microscale's products have no forward-mode gradients")
    return torch.is_grad_enabled() and any(
        isinstance(operand, Tensor) and operand.requires_grad for operand in operands
    )


def save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Keeps an operator's arguments for its backward pass; `saved_arguments` gives them back."""
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))
    ctx.constants = [None if isinstance(value, Tensor) else value for value in inputs]


def saved_arguments(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
    return [constant if tensor is None else tensor for tensor, constant in pairs]
