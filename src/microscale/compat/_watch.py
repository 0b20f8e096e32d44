"""Tells whether a CPU tensor's bytes have changed, usually without reading them.

A tensor's version counter misses writes through `.data`, which is how engines load weights. But
PyTorch clears a storage's copy-on-write flag whenever it hands out a pointer that can write. So we
set that flag, and hash the bytes only when it is clear, or when memory is shared outside PyTorch.
"""

import ctypes
import weakref
from collections.abc import Callable

import numpy as np
import xxhash
from torch import Tensor

from ..torch_private import address_of, is_copy_on_write, make_copy_on_write

_LINE = 64  # A sample is a cache line, which costs no more to read than one byte.
_SAMPLES = 64

# For the id of each flagged storage, its epoch: an object that is replaced when the flag is found
# clear. Views of a storage share its flag, so one view's watch must not hide a write from another.
_epochs: dict[int, object] = {}


def _epoch(tensor: Tensor) -> object | None:
    """Returns the storage's epoch, or None if PyTorch may have written since it was flagged."""
    key = id(tensor.untyped_storage())
    if not is_copy_on_write(tensor):
        _epochs.pop(key, None)
    return _epochs.get(key)


class Watch:
    """Watches the bytes of one view, which it does not keep alive. It is not thread-safe."""

    def __init__(self, tensor: Tensor, on_free: Callable[[], object]) -> None:
        key = id(tensor.untyped_storage())

        def forget(_: object) -> None:
            _epochs.pop(key, None)
            on_free()

        self._storage = weakref.ref(tensor.untyped_storage(), forget)
        self._earlier = _epoch(tensor)
        self._epoch: object | None = None
        self._digest = xxhash.xxh3_128_digest(_memory(tensor).data)

    def arm(self, tensor: Tensor) -> None:
        """Sets the flag. Our own reads since `__init__` or `matches` may have cleared it."""
        # `numpy()` makes a storage non-resizable, as do `from_numpy`, files and shared memory.
        storage, self._epoch = tensor.untyped_storage(), None
        if storage.resizable() and make_copy_on_write(tensor):
            self._epoch = _epochs[id(storage)] = self._earlier or _epochs.get(id(storage), object())
            self._read = _sampler(_memory(tensor))
            self._sample = self._read()

    def matches(self, tensor: Tensor) -> bool:
        """`tensor` must have the offset, dtype, shape and strides of the one that is watched."""
        if self._storage() is not tensor.untyped_storage():
            return False
        self._earlier = _epoch(tensor)
        # The sample is for pointers that were taken before the flag was set.
        if self._earlier and self._earlier is self._epoch and self._read() == self._sample:
            return True
        if xxhash.xxh3_128_digest(_memory(tensor).data) != self._digest:
            return False
        self.arm(tensor)
        return True

    def __del__(self) -> None:
        """Clears the flag, under which PyTorch 2.13 cannot resize a storage."""
        if (storage := self._storage()) is not None:
            storage.data_ptr()


def _memory(tensor: Tensor) -> np.ndarray:
    """Returns the bytes from the first element to the last, without keeping them alive."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    size = (sum((length - 1) * stride for length, stride in steps) + 1) * tensor.element_size()
    memory = (ctypes.c_char * size).from_address(address_of(tensor))
    return np.frombuffer(memoryview(memory), np.uint8)


def _sampler(memory: np.ndarray) -> Callable[[], bytes]:
    """Returns a function that reads one line, at a pseudo-random place, from each equal part."""
    total = len(memory) // _LINE
    if total <= 2 * _SAMPLES:
        return memory.tobytes
    lines = memory[: total * _LINE].reshape(total, _LINE)
    edges = np.arange(_SAMPLES + 1) * total // _SAMPLES
    chosen = np.random.default_rng(0).integers(edges[:-1], edges[1:])
    return lambda: lines.take(chosen, axis=0).tobytes()
