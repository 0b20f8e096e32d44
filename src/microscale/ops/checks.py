"""Argument checks that the matmuls share. They run on every decode step, so they must be cheap."""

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
from ..tensor import QuantizedTensor, Storage, storage


def check_quantized(name: str, value: Any) -> Storage:
    if not isinstance(value, QuantizedTensor):
        raise TypeError(
            f"{name} is a {type(value).__name__}, but must be a QuantizedTensor; "
            "microscale.quantize makes one"
        )
    return storage(value)


def check_activations(x: Any, axes: Sequence[str] | None) -> torch.Size:
    """Checks `x` and returns its shape. `axes` names its axes, and None allows any [..., K]."""
    if not isinstance(x, QuantizedTensor):
        check_tensor("x", x, FLOAT_DTYPES)
    elif storage(x).lost_gradient and torch.is_grad_enabled():
        raise RuntimeError(
            "x was quantized from a tensor that requires a gradient, which would be lost; "
            "pass that tensor with activation_format=, or detach it before quantizing"
        )
    shape = x.shape
    if axes is not None:
        check_rank("x", shape, axes)
    elif not shape:
        raise ValueError("x has shape [], but must be [..., K]")
    return shape


def check_weights(
    name: str, w: Any, axes: Sequence[str], x: Operand, columns: int | None
) -> tuple[int, ...]:
    """Checks `w` and returns its shape. Its last axis must have `columns` entries, if given."""
    own = check_quantized(name, w)
    check_rank(name, own.shape, axes)
    if not (own.codes.is_cpu and getattr(x, "is_cpu", False)):  # Reading `device` is slower.
        check_device(name, w.device, "x", x.device)
    if columns is not None and own.shape[-1] != columns:
        raise ValueError(
            f"x has shape {list(x.shape)} and {name} has shape {list(w.shape)}, "
            "but their last axes must be equal"
        )
    return own.shape


def check_beside(
    x: Operand, name: str, value: Any, dtypes: Sequence[Any], shape: Sequence[int], reason: str
) -> None:
    """Checks a tensor argument's dtype and shape, and that it is on the same device as `x`."""
    check_tensor(name, value, dtypes)
    check_shape(name, value.shape, shape, reason)
    check_device(name, value.device, "x", x.device)


def check_range(name: str, values: Tensor, least: int, most: int, meaning: str) -> None:
    """Checks the range of CPU indices. GPU kernels clamp theirs instead, which avoids a sync."""
    if values.is_cpu and values.numel() > 0:
        # A list is quicker than a reduction for the handful of values in a decode step.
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
    check_beside(x, "out", out, dtypes, shape, "to hold the result")
    return out.dtype
