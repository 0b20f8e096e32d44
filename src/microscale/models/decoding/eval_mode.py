"""Eval mode for the length of a forward pass, on a model that threads may share."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

_lock = threading.Lock()
_holders: Counter[nn.Module] = Counter()  # for each module taken out of train mode


@contextlib.contextmanager
def eval_mode(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Train mode turns dropout on, and makes gradient checkpointing drop the KV cache.

    The last thread to leave puts each module back in train mode, if it was in it.
    """
    held = []
    try:
        with _lock:
            for module in modules:
                if module.training or module in _holders:
                    held.append(module)
                    _holders[module] += 1
                    module.training = False
        yield
    finally:
        with _lock:
            for module in held:
                _holders[module] -= 1
                if _holders[module] <= 0:
                    del _holders[module]
                    module.training = True
