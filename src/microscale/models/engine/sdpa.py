"""Keeps transformers' attention off cuDNN, which builds a plan for each new masked shape."""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch.backends import cuda

_lock = threading.Lock()
_holders: set[object] = set()  # The setting is the whole process's, so the last one restores it.


@contextlib.contextmanager
def without_cudnn(device: torch.device) -> Iterator[None]:
    """Every decode step has a new length, and so would pay for a plan."""
    holder = object()
    try:
        with _lock:
            # Without the math kernel, the caller has narrowed the choice on purpose.
            is_default = cuda.cudnn_sdp_enabled() and cuda.math_sdp_enabled()
            if device.type == "cuda" and (_holders or is_default):
                _holders.add(holder)
                cuda.enable_cudnn_sdp(False)
        yield
    finally:
        with _lock:
            if _holders == {holder}:
                cuda.enable_cudnn_sdp(True)
            _holders.discard(holder)
