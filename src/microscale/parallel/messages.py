"""The payload of an all-to-all: one row of bytes per token, in buffers that are reused."""

import itertools
import math
import threading
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..backends import CPU, backend_for
from ..display import dtype_name
from ..tensor import materialized

_MIN_POOLED_BYTES = 1 << 16  # smaller buffers cause too few page faults to be worth pooling
_MAX_IDLE_BUFFERS = 8
_ALIGNMENT = 16  # bytes; the width of a message row is a multiple of this


class BufferPool:
    """Reuses CPU buffers, since page faults in a new one can take longer than the all-to-all."""

    def __init__(self) -> None:
        # These are not arrays, or views of a loan would keep the buffer alive and not the loan.
        self._idle: list[memoryview] = []
        self._lent: dict[int, weakref.ref[np.ndarray]] = {}  # by the id of the buffer
        self._lock = threading.Lock()

    def bytes(self, shape: Sequence[int], device: torch.device) -> Tensor:
        size = math.prod(shape)
        if device != CPU or size == 0:  # PyTorch cannot view NumPy's empty arrays as other dtypes
            return torch.empty(tuple(shape), dtype=torch.uint8, device=device)
        return torch.from_numpy(self.array(size).reshape(shape))

    def array(self, size: int) -> np.ndarray:
        """Lends a buffer until the array, and every view and tensor of it, is gone."""
        if size < _MIN_POOLED_BYTES:
            return np.empty(size, np.uint8)
        block = self._take(size)
        lent, idle, loans = np.frombuffer(block, np.uint8, size), self._idle, self._lent

        def take_back(_: object) -> None:
            del loans[id(block)]
            idle.append(block)

        loans[id(block)] = weakref.ref(lent, take_back)
        return lent

    def _take(self, size: int) -> memoryview:
        with self._lock:
            del self._idle[:-_MAX_IDLE_BUFFERS]
            for index in range(len(self._idle) - 1, -1, -1):  # the latest may still be in cache
                if size <= len(self._idle[index]) <= 2 * size:
                    return self._idle.pop(index)
        # A new buffer has an eighth to spare, since the next call's traffic will differ.
        return np.empty(size + size // 8, np.uint8).data


def as_bytes(part: Tensor) -> Tensor:
    """Views a matrix as bytes, because PyTorch cannot index every narrow dtype."""
    if part.stride(1) != 1 or part.numel() == 0:
        part = part.clone(memory_format=torch.contiguous_format)
    return _viewed(materialized(part), torch.uint8)


class Message:
    """Lays several [T, *] tensors, the parts, side by side in one row of bytes per token."""

    def __init__(self, parts: Sequence[Tensor], buffers: BufferPool) -> None:
        self._buffers, self._dtypes = buffers, [part.dtype for part in parts]
        self._parts = [as_bytes(part) for part in parts]
        ends = [*itertools.accumulate([part.shape[1] for part in self._parts])]
        self._spans = [*map(slice, [0, *ends], ends)]
        self.width = -(-ends[-1] // _ALIGNMENT) * _ALIGNMENT

    def describe(self) -> str:
        """Returns the dtype and width of each part, which all ranks must agree on."""
        parts = zip(self._dtypes, self._spans, strict=True)
        return " ".join([f"{dtype_name(dtype)}:{span.stop - span.start}" for dtype, span in parts])

    def pack(self, tokens: Tensor) -> Tensor:
        """Builds the send buffer, with a row for each token index in `tokens`."""
        rows = self._buffers.bytes((tokens.shape[0], self.width), tokens.device)
        if self._spans[-1].stop < self.width:
            rows[:, self._spans[-1].stop :] = 0
        gather = backend_for(rows.device).gather_rows
        for part, span in zip(self._parts, self._spans, strict=True):
            if part.shape[0]:  # otherwise the only rows are those that stand in for headers
                gather(part, slice(0, span.stop - span.start), tokens, rows, span.start)
        self._parts = []  # a message in flight must not keep the caller's tensors alive
        return rows

    def sort_choices(self, rows: Tensor, experts: range) -> tuple[Tensor, ...]:
        """Runs `Backend.sort_choices` on the expert ids, which are the last part."""
        return backend_for(rows.device).sort_choices(rows, self._spans[-1], experts)

    def part(
        self, rows: Tensor, index: int, indices: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Copies part number `index` out of the received rows, or out of rows[indices]."""
        span = self._spans[index]
        out = self._output((rows if indices is None else indices).shape[0], span, rows, out)
        if indices is None:
            out.copy_(rows[:, span])
        else:
            backend_for(rows.device).gather_rows(rows, span, indices, out, 0)
        return _viewed(out, self._dtypes[index])

    def scatter(
        self, rows: Tensor, index: int, slots: Tensor, count: int, out: Tensor | None
    ) -> Tensor:
        """Copies part `index` of row r to each output row slots[r, j]. Row `count` is discarded."""
        span = self._spans[index]
        out = self._output(count + 1, span, rows, out)
        if rows.is_cpu:  # NumPy copies whole rows, and only those that are kept
            is_kept = slots.numpy() < count
            out.numpy()[slots.numpy()[is_kept]] = rows.numpy()[is_kept.nonzero()[0], span]
        else:
            for column in slots.unbind(1):
                out.index_copy_(0, column, rows[:, span])
        return _viewed(out[:count], self._dtypes[index])

    def _output(self, count: int, span: slice, rows: Tensor, out: Tensor | None) -> Tensor:
        if out is not None:
            return out[:count]
        return self._buffers.bytes((count, span.stop - span.start), rows.device)


def _viewed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.shape[1] == 0:  # PyTorch refuses to view an empty tensor with these strides
        return tensor.new_empty(tensor.shape, dtype=dtype)
    return tensor if tensor.dtype == dtype else tensor.view(dtype)
