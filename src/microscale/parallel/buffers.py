"""Memory for messages, which is used again once nothing refers to it."""

import math
import threading
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# Smaller blocks cost no page faults to speak of.
_SMALLEST = 1 << 16
_MOST_IDLE = 8


class Buffers:
    """Fresh pages can take longer than the message. A GPU's allocator keeps its blocks already."""

    def __init__(self) -> None:
        self._idle: list[np.ndarray] = []
        self._lock = threading.Lock()

    def bytes(self, shape: Sequence[int], device: torch.device) -> Tensor:
        size = math.prod(shape)
        if device.type != "cpu" or size < _SMALLEST:
            return torch.empty(tuple(shape), dtype=torch.uint8, device=device)
        with self._lock:
            fitting = [
                (len(block), i)
                for i, block in enumerate(self._idle)
                if size <= len(block) <= 4 * size
            ]
            # With some room to spare, since the next call's traffic will differ a little.
            block = (
                self._idle.pop(min(fitting)[1]) if fitting else np.empty(size + size // 8, np.uint8)
            )
            del self._idle[:-_MOST_IDLE]
        lent = block[:size].reshape(shape)  # the tensor and all its views keep this alive
        weakref.finalize(lent, self._idle.append, block)
        return torch.from_numpy(lent)
