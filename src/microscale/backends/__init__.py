"""Chooses a backend: the one that `use_backend` names, or else the one for the tensor's device."""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from ..tensor import Layout
from . import cpu, reference
from .interface import Backend

_BACKENDS: dict[str, Backend] = {"reference": reference, "cpu": cpu}
_CPU = torch.device("cpu")
_chosen: ContextVar[str | None] = ContextVar("microscale_backend", default=None)

# By name, which is how a layout crosses torch.library.
LAYOUTS: dict[str, Layout] = {layout.name: layout for layout in cpu.LAYOUTS}


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's operations on "reference" (plain PyTorch) or "cpu" (native kernels)."""
    if name not in _BACKENDS:
        raise ValueError(f"unknown backend {name!r}; the backends are {', '.join(_BACKENDS)}")
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def backend_for(device: torch.device) -> Backend:
    name = _chosen.get()
    if name != "reference" and (device == _CPU or device.type == "cpu"):  # the first is quicker
        return cpu
    if name == "reference" or device.type == "meta":
        return reference
    if name == "cpu":
        raise ValueError(f"the tensors are on {device}, but the backend 'cpu' needs them on cpu")
    warnings.warn(
        f"microscale has no kernels for {device.type}, so it uses the slow reference backend; "
        "use_backend('reference') accepts that without this warning",
        stacklevel=1,
    )
    return reference
