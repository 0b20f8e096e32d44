"""Eval mode for a model that is being trained, and that threads may share."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator

from torch import nn

_lock = threading.Lock()
_holders: Counter[nn.Module] = Counter()  # how many threads hold each module in eval mode


@contextlib.contextmanager
def eval_mode(modules: list[nn.Module]) -> Iterator[None]:
    """Puts the modules of a model that threads may share in eval mode, for one forward pass.

    Train mode turns dropout on, and makes gradient checkpointing drop the KV cache. The last thread
    to leave restores each module's mode.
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
