"""Keeps the prepared form of weights that callers pass as plain tensors on every call.

An entry is used only while all of this holds, for both the data and the scales:

- The storage is the same object, so an address that was freed and reused never matches.
- The tensor shares the version counter that was recorded, and that counter has not moved.
- A sample of the bytes is unchanged. Writes through `.data`, NumPy or a raw pointer move no
  counter, and reading every byte would take as long as the GEMM.

Only the CPU kernels need prepared weights. The others read the public layout, so a CUDA graph never
captures a copy that could go stale.
"""

import ctypes
import functools
import math
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..backends import chosen_backend
from ..ops.codec import prepare
from ..ops.custom_ops import is_traced
from ..tensor import QuantizedTensor, is_lazy
from ..torch_private import shares_version, version_of, version_witness
from . import _CACHE_BYTES

_LINE = 64  # A sample is a cache line, which costs no more to read than one byte.
_LINES_PER_MATRIX, _LEAST_LINES = 16, 128
_COMPARED_WHOLE = 32 << 10


class _Watch:
    """Tells whether a tensor has changed. It does not keep the tensor's memory alive."""

    def __init__(self, tensor: Tensor, matrices: int, on_free: Callable[[object], object]) -> None:
        self._storage = weakref.ref(tensor.untyped_storage(), on_free)
        self._witness = None if tensor.is_inference() else version_witness(tensor)
        self._version = None if self._witness is None else version_of(self._witness)
        self._read = _sampler(tensor, matrices)
        self.sample = self._read()

    def matches(self, tensor: Tensor) -> bool:
        """`tensor` must have the address, dtype, shape and strides of the one that is watched."""
        if self._storage() is not tensor.untyped_storage():
            return False
        if self._witness is not None and not (
            version_of(tensor) == self._version and shares_version(tensor, self._witness)
        ):
            return False
        return self._read() == self.sample


class _Entry(NamedTuple):
    weights: QuantizedTensor
    data: _Watch
    scales: _Watch
    nbytes: int


# The least recently used entry is first. A storage's finalizer can run at any time, so it removes
# its entries without the lock, and loops go over a copy.
_entries: dict[Hashable, _Entry] = {}
_max_bytes, _inference_tensors = _CACHE_BYTES, False
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def configure(max_bytes: int, inference_tensors: bool) -> None:
    global _max_bytes, _inference_tensors
    with _lock:
        _max_bytes, _inference_tensors = max_bytes, inference_tensors
        _entries.clear()


def clear() -> None:
    with _lock:
        _entries.clear()


def prepared(
    data: Tensor, scales: Tensor, meaning: Hashable, wrap: Callable[[], QuantizedTensor]
) -> QuantizedTensor:
    """Returns `prepare(wrap())`, or only `wrap()` where that cannot be kept.

    `meaning` is whatever `wrap` depends on, other than the two tensors.
    """
    if is_traced(data, scales) or not _can_keep(data, scales):
        return wrap()
    key = meaning, _place(data), _place(scales)
    # The lock also covers `prepare`, so that threads which share weights prepare them once.
    with _lock:
        entry = _entries.pop(key, None)
        if entry is not None and entry.data.matches(data) and entry.scales.matches(scales):
            _entries[key] = entry
            return entry.weights
        del entry  # A stale copy is freed before its replacement is allocated.
        # The watches start first, so that they see a write which races with `prepare`.
        forget = functools.partial(_entries.pop, key)  # The dead reference is pop's default.
        matrices = math.prod(data.shape[:-2])
        watches = _Watch(data, matrices, forget), _Watch(scales, matrices, forget)
        weights = prepare(wrap())
        nbytes = weights.nbytes + sum(len(watch.sample) for watch in watches)
        had_room = _add(key, _Entry(weights, *watches, nbytes))
    if not had_room:
        warnings.warn(
            f"the prepared weights do not fit the cache's {_max_bytes:,} bytes, so some are "
            "prepared again when next used; microscale.compat.set_weight_cache raises the limit",
            stacklevel=1,
        )
    return weights


def _can_keep(data: Tensor, scales: Tensor) -> bool:
    if not _max_bytes or chosen_backend() not in (None, "cpu"):
        return False
    for tensor in (data, scales):
        if not tensor.is_cpu or is_lazy(tensor) or not tensor.data_ptr():
            return False
        if tensor.is_inference() and not _inference_tensors:
            warnings.warn(
                "these weights were made or viewed as another dtype in inference mode, so nothing "
                "records writes to them, and each call prepares them again; see "
                "microscale.compat.set_weight_cache",
                stacklevel=1,
            )
            return False
    return True


def _place(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_inference()


def _add(key: Hashable, entry: _Entry) -> bool:
    """Adds an entry within the limit, and returns whether all of them fit."""
    if entry.nbytes > _max_bytes:
        return False
    held = _entries.copy()
    total = entry.nbytes + sum(own.nbytes for own in held.values())
    had_room = total <= _max_bytes
    for oldest, own in held.items():
        if total <= _max_bytes:
            break
        _entries.pop(oldest, None)
        total -= own.nbytes
    _entries[key] = entry
    return had_room


def _sampler(tensor: Tensor, matrices: int) -> Callable[[], bytes]:
    """Returns a function that reads a sample by address, so only while the tensor is still there.

    The memory from the first element to the last is cut into equal parts, and one line of each is
    read. Its place in the part is pseudo-random, so that the lines do not share a few columns.
    """
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    size = (sum((length - 1) * stride for length, stride in steps) + 1) * tensor.element_size()
    size *= tensor.numel() > 0
    count = max(_LINES_PER_MATRIX * matrices, _LEAST_LINES)
    if size <= max(_COMPARED_WHOLE, 2 * count * _LINE):
        return functools.partial(ctypes.string_at, tensor.data_ptr(), size)
    skipped = -tensor.data_ptr() % _LINE
    total = (size - skipped) // _LINE
    memory = (ctypes.c_char * (total * _LINE)).from_address(tensor.data_ptr() + skipped)
    lines = np.frombuffer(memoryview(memory), np.uint8).reshape(total, _LINE)
    edges = np.arange(count + 1) * total // count
    chosen = np.random.default_rng(0).integers(edges[:-1], edges[1:])
    return lambda: lines.take(chosen, axis=0).tobytes()
