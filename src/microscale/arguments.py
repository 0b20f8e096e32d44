"""Checks of tensor arguments. Each error names the argument, what it is and what it should be."""

from collections.abc import Sequence
from typing import Any

import torch

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_dtype(name: str, dtype: Any, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        choices = " or ".join(str(choice) for choice in allowed)
        raise TypeError(f"{name} is {dtype!r}, but must be {choices}")


def check_shape(name: str, shape: Sequence[int], expected: Sequence[int], reason: str) -> None:
    if tuple(shape) != tuple(expected):
        raise ValueError(f"{name} has shape {list(shape)}, but must be {list(expected)} {reason}")


def check_rank(name: str, shape: Sequence[int], axes: Sequence[str]) -> None:
    if len(shape) != len(axes):
        raise ValueError(f"{name} has shape {list(shape)}, but must be [{', '.join(axes)}]")


def check_device(name: str, device: torch.device, other: str, expected: torch.device) -> None:
    if device != expected:
        raise ValueError(f"{name} is on {device}, but {other} is on {expected}")


def check_tensor(name: str, value: Any, dtypes: Sequence[torch.dtype]) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a torch.Tensor")
    if value.layout != torch.strided:
        raise TypeError(f"{name} is {value.layout}, but must be a dense tensor")
    check_dtype(name, value.dtype, dtypes)
