"""Memory for messages, which is used again once nothing refers to it."""

import itertools
import math
import threading
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..backends import backend_for
from ..display import dtype_name
from ..tensor import materialized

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


_ALIGNMENT = 16


def as_bytes(part: Tensor) -> Tensor:
    """[rows, columns] of any dtype, which may be one that PyTorch cannot index."""
    if part.stride(1) != 1 or part.numel() == 0:
        part = part.clone(memory_format=torch.contiguous_format)
    return _viewed(materialized(part), torch.uint8)


class Message:
    def __init__(self, parts: Sequence[Tensor], buffers: Buffers) -> None:
        self._buffers, self._dtypes = buffers, [part.dtype for part in parts]
        self._parts = [as_bytes(part) for part in parts]
        ends = list(itertools.accumulate(part.shape[1] for part in self._parts))
        self._spans = [slice(*pair) for pair in itertools.pairwise([0, *ends])]
        self.width = -(-ends[-1] // _ALIGNMENT) * _ALIGNMENT

    def describe(self) -> str:
        """What the ranks must agree on."""
        widths = [span.stop - span.start for span in self._spans]
        return " ".join(
            f"{dtype_name(dtype)}:{width}"
            for dtype, width in zip(self._dtypes, widths, strict=True)
        )

    def pack(self, tokens: Tensor) -> Tensor:
        """A row for each of these tokens."""
        rows = self._buffers.bytes((tokens.shape[0], self.width), tokens.device)
        if self._spans[-1].stop < self.width:
            rows[:, self._spans[-1].stop :] = 0
        gather = backend_for(rows.device).gather_rows
        for part, span in zip(self._parts, self._spans, strict=True):
            gather(part, slice(0, span.stop - span.start), tokens, rows, span.start)
        self._parts = []  # so that a message on its way holds none of the caller's tensors
        return rows

    def sort_choices(self, rows: Tensor, experts: range) -> tuple[Tensor, ...]:
        """As in `Steps`, where the last part is the expert ids."""
        return backend_for(rows.device).sort_choices(rows, self._spans[-1], experts)

    def part(
        self, rows: Tensor, index: int, picks: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """One part of the rows that came, or of those in `picks`, as a tensor of its own."""
        span = self._spans[index]
        out = self._room((rows if picks is None else picks).shape[0], span, rows, out)
        if picks is None:
            out.copy_(rows[:, span])
        else:
            backend_for(rows.device).gather_rows(rows, span, picks, out, 0)
        return _viewed(out, self._dtypes[index])

    def scatter(
        self, rows: Tensor, index: int, places: Tensor, count: int, out: Tensor | None
    ) -> Tensor:
        """`count` rows, of which places[r, j] gets row r's part. A place of `count` is nowhere."""
        span = self._spans[index]
        out = self._room(count + 1, span, rows, out)
        for column in places.unbind(1):
            out.index_copy_(0, column, rows[:, span])
        return _viewed(out[:count], self._dtypes[index])

    def _room(self, count: int, span: slice, rows: Tensor, out: Tensor | None) -> Tensor:
        if out is not None:
            return out[:count]
        return self._buffers.bytes((count, span.stop - span.start), rows.device)


def _viewed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.shape[1] == 0:  # whose strides PyTorch would refuse
        return tensor.new_empty(tensor.shape, dtype=dtype)
    return tensor if tensor.dtype == dtype else tensor.view(dtype)
