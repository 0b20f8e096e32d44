"""Compares and measures tensors."""

from typing import Any

import torch
from torch import Tensor

from ....torch_private import tree_leaves


def calc_diff(x: Tensor, y: Tensor) -> float:
    """Returns DeepGEMM's error measure, 1 - 2 sum(xy) / sum(x^2 + y^2), in float64."""
    x, y = x.double(), y.double()
    total = (x * x + y * y).sum().item()
    return 1 - 2 * (x * y).sum().item() / total if total else 0.0


def count_bytes(*tensors: Any) -> int:
    """Returns the size of tensors, which may be None or nested in tuples and lists."""
    return sum(tensor.nbytes for tensor in tree_leaves(tensors) if tensor is not None)


def assert_bitwise_equal(x: Tensor, y: Tensor, label: str = "") -> None:
    title = f"{label}: " if label else ""
    if (x.shape, x.dtype) != (y.shape, y.dtype):
        raise AssertionError(f"{title}{x.dtype} {list(x.shape)} is not {y.dtype} {list(y.shape)}")
    left, right = (tensor.reshape(-1, 1).clone().view(torch.uint8) for tensor in (x, y))
    if len(different := (left != right).any(1).nonzero()):
        raise AssertionError(
            f"{title}{len(different)} of {x.numel()} elements differ, "
            f"the first at flat index {int(different[0])}"
        )
