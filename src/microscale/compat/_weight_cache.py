"""Keeps the prepared form of weights that callers pass as plain tensors on every call.

An entry is used only while the bytes of both the data and the scales are unchanged.

Only the CPU kernels need prepared weights. The others read the public layout, so a CUDA graph never
captures a copy that could go stale.
"""

import functools
import os
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import Tensor

from ..backends import chosen_backend
from ..ops.codec import prepare
from ..ops.custom_ops import is_traced
from ..tensor import QuantizedTensor, is_lazy
from . import _CACHE_BYTES
from ._watch import Watch


class _Entry(NamedTuple):
    weights: QuantizedTensor
    data: Watch
    scales: Watch


# The least recently used entry is first. A storage's finalizer can run at any time, so it removes
# its entries without the lock, and loops go over a copy.
_entries: dict[Hashable, _Entry] = {}
_max_bytes = _CACHE_BYTES
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def configure(max_bytes: int) -> None:
    global _max_bytes
    with _lock:
        _max_bytes = max_bytes
        clear()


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
        forget = functools.partial(_entries.pop, key, None)
        watches = Watch(data, forget), Watch(scales, forget)
        weights = prepare(wrap())
        watches[0].arm(data)
        watches[1].arm(scales)
        had_room = _add(key, _Entry(weights, *watches))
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
    return all(t.is_cpu and t.numel() and not is_lazy(t) for t in (data, scales))


def _place(tensor: Tensor) -> Hashable:
    where = id(tensor.untyped_storage()), tensor.storage_offset()
    return where, tensor.dtype, tensor.shape, tensor.stride()


def _add(key: Hashable, entry: _Entry) -> bool:
    """Adds an entry within the limit, and returns whether all of them fit."""
    if entry.weights.nbytes > _max_bytes:
        return False
    held = _entries.copy()
    total = entry.weights.nbytes + sum(own.weights.nbytes for own in held.values())
    had_room = total <= _max_bytes
    for oldest, own in held.items():
        if total <= _max_bytes:
            break
        _entries.pop(oldest, None)
        total -= own.weights.nbytes
    _entries[key] = entry
    return had_room
