"""Argument checks that the products share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..arguments import (
    FLOAT_DTYPES,
    check_device,
    check_dtype,
    check_rank,
    check_shape,
    check_tensor,
)
from ..backends.interface import Operand
from ..tensor import (
    QuantizedTensor,
    storage,
)


def check_quantized(name: str, value: Any) -> None:
    if not isinstance(value, QuantizedTensor):
        raise TypeError(
            f"{name} is a {type(value).__name__}, but must be a QuantizedTensor; "
            "microscale.quantize makes one"
        )


def check_activations(x: Any, axes: Sequence[str] | None) -> None:
    if not isinstance(x, QuantizedTensor):
        check_tensor("x", x, FLOAT_DTYPES)
    elif storage(x).lost_gradient and torch.is_grad_enabled():
        raise RuntimeError(
            "x was quantized from a tensor that requires a gradient, which would be lost; "
            "pass that tensor with activation_format=, or detach it before quantizing"
        )
    if axes is not None:
        check_rank("x", x.shape, axes)
    elif len(x.shape) == 0:
        raise ValueError("x has shape [], but must be [..., K]")


def check_weights(name: str, w: Any, axes: Sequence[str], x: Operand) -> None:
    check_quantized(name, w)
    check_rank(name, storage(w).shape, axes)
    check_device(name, w.device, "x", x.device)


def check_columns(name: str, w: QuantizedTensor, x: Operand) -> None:
    if storage(w).shape[-1] != x.shape[-1]:
        raise ValueError(
            f"x has shape {list(x.shape)} and {name} has shape {list(w.shape)}, "
            "but their last axes must be equal"
        )


def check_companion(
    name: str,
    value: Any,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int],
    reason: str,
    x: Operand,
) -> None:
    check_tensor(name, value, dtypes)
    check_shape(name, value.shape, shape, reason)
    check_device(name, value.device, "x", x.device)


def check_range(name: str, values: Tensor, least: int, most: int, meaning: str) -> None:
    """Values on a GPU are not read back: there the kernels bound them."""
    if values.is_cpu and values.numel() > 0:
        # A list is quicker than a reduction for the handful of values that decoding brings.
        few = values.numel() <= 64
        found = values.flatten().tolist() if few else [int(end) for end in values.aminmax()]
        for value in (min(found), max(found)):
            if not least <= value <= most:
                raise ValueError(f"{name} holds {value}, outside {least} to {most}, {meaning}")


def output_dtype(
    x: Operand, shape: Sequence[int], out: Tensor | None, out_dtype: torch.dtype | None
) -> torch.dtype:
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype, FLOAT_DTYPES)
    if out is None:
        return out_dtype or (x.dtype if isinstance(x, Tensor) else torch.bfloat16)
    dtypes = FLOAT_DTYPES if out_dtype is None else (out_dtype,)
    check_companion("out", out, dtypes, shape, "to hold the result", x)
    return out.dtype
