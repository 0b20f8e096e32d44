"""The APIs of DeepGEMM, DeepEP and MSLK, implemented on microscale for every backend.

Importing this package loads none of them, nor torch.
"""

import importlib
from typing import Literal

__all__ = ["clear_weight_cache", "install", "set_weight_cache"]

_CACHE_BYTES = 4 << 30


def install(*, layout: Literal["deepep", "ascend"] | None = None, force: bool = False) -> list[str]:
    """Makes `import deep_gemm`, `import deep_ep` and `torch.ops.mslk` reach ours, in this process.

    It returns those of "deep_gemm", "deep_ep" and "mslk" that now do.

    Args:
        layout: Whether `deep_ep` follows DeepEP or its Ascend port. None keeps an earlier call's
            choice, and is otherwise DeepEP.
        force: Shadows a real installation, which is otherwise left alone.
    """
    return importlib.import_module("._install", __name__).install(layout, force)


def set_weight_cache(max_bytes: int = _CACHE_BYTES) -> None:
    """Empties and configures the cache of prepared weights that the GEMMs keep on the CPU.

    Args:
        max_bytes: Beyond this, the least recently used weights are dropped. 0 turns the cache off.
    """
    if not isinstance(max_bytes, int) or max_bytes < 0:
        raise ValueError(f"max_bytes is {max_bytes!r}, but must be an integer, 0 or more")
    importlib.import_module("._weight_cache", __name__).configure(max_bytes)


def clear_weight_cache() -> None:
    """Drops all prepared weights. Call it after a write through a raw pointer, or to resize one."""
    importlib.import_module("._weight_cache", __name__).clear()
