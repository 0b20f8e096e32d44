"""The KV cache's options: its format, and its budget of memory."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

import torch

from .binding import Binding, bind
from .eval_mode import eval_mode

_FORMATS = {"mxint8": "mxint8", "mxfp8": "mxfp8_e4m3", "mxfp8_e4m3": "mxfp8_e4m3", "none": None}
_DEFAULT_FORMAT = "_microscale_kv_cache_format"  # The attribute that holds a model's default.
# The limit, the use and the statistics of a container's memory, in cgroups v2 and v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)


def check_cache_options(format: str | None, budget: int | None = None) -> str | None:
    """Returns the format's full name, or None for a cache in the model's dtype."""
    if budget is not None and (type(budget) is not int or budget < 1):
        raise ValueError(f"kv_cache_bytes is {budget!r}, but must be None or an integer from 1 up")
    if format is not None and (not isinstance(format, str) or format.lower() not in _FORMATS):
        raise ValueError(f"kv_cache_format is {format!r}, but must be 'mxint8', 'mxfp8' or 'none'")
    return _FORMATS[(format or "none").lower()]


def default_cache_format(model: Any) -> str | None:
    return getattr(model, _DEFAULT_FORMAT, None)


def set_default_cache_format(model: Any, format: str | None) -> None:
    if name := check_cache_options(format):
        bind_with_cache(model, name)
        setattr(model, _DEFAULT_FORMAT, name)


def bind_with_cache(
    model: Any, format: str | None, budget: int | None = None, records_routing: bool = False
) -> Binding:
    """Binds the model, and refuses options that transformers' own cache would not honour."""
    name = check_cache_options(default_cache_format(model) if format is None else format, budget)
    with eval_mode(list(model.modules())):
        binding = bind(model, name, records_routing)
    if binding.program is None and (name or budget):
        remedy = "pass kv_cache_format='none'" if name and format is None else "leave it out"
        raise ValueError(
            f"{'kv_cache_format' if name else 'kv_cache_bytes'} needs the paged KV cache, but "
            f"this model's decoder is {binding.description}; {remedy}"
        )
    return binding


def default_budget(device: torch.device) -> int:
    """Half of the device's free memory, which leaves the rest for activations and logits."""
    if device.type in ("cuda", "xpu", "npu"):
        own = torch.get_device_module(device)
        cached = own.memory_reserved(device) - own.memory_allocated(device)
        return (own.mem_get_info(device)[0] + cached) // 2
    return _free_host_memory() // 2


def _free_host_memory() -> int:
    free = 8 << 30
    with contextlib.suppress(AttributeError, OSError, ValueError):  # Only Linux says what is free.
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        free = 1024 * _field("MemAvailable:", Path("/proc/meminfo").read_text())
    for names in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError):
            limit, used, statistics = (Path("/sys/fs/cgroup", name).read_text() for name in names)
            files = _field("inactive_file", statistics) + _field("active_file", statistics)
            free = min(free, int(limit) - int(used) + files)  # Cached files can be dropped.
    return max(free, 0)


def _field(name: str, text: str) -> int:
    found = re.search(rf"^{name}\s+(\d+)", text, re.MULTILINE)
    return int(found[1] if found else "")
