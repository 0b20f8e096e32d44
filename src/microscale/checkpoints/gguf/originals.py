"""Values that llama.cpp's form of a tensor rounds, kept in our record as base64 of float32.

They are used only while they still give the stored tensor, since another program may change that.
"""

import base64
from typing import Any

import torch
from torch import Tensor


def encode(values: Tensor) -> str:
    return base64.b64encode(values.float().numpy().astype("<f4").tobytes()).decode()


def decode(text: Any, shape: tuple[int, ...]) -> Tensor | None:
    """Returns None unless `text` holds a tensor of this shape."""
    try:
        return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.float32).view(shape)
    except (ValueError, TypeError, RuntimeError):
        return None


def room(count: int) -> int:
    """Returns an upper bound on the length of `count` encoded values."""
    return 16 * count // 3 + 4
