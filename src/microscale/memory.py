"""Returns freed memory to the system."""

import ctypes
import gc


def trim_heap() -> None:
    """Trims glibc's heap, which would otherwise keep the pages of freed tensors."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def release_memory() -> None:
    """As `trim_heap`, after freeing what reference cycles hold. That takes tenths of a second."""
    gc.collect()
    trim_heap()
