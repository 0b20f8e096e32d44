"""Chooses a backend: the one that `use_backend` names, or else the one for the tensor's device.

Backends are imported on first use, so that triton and the compiled core each work alone.
"""

import contextlib
import functools
import importlib
import importlib.util
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from ..formats import Format
from ..tensor import Layout, QuantizedTensor, format_of
from .interface import Backend, Operand

_NAMES = ("reference", "cpu", "triton")
CPU = torch.device("cpu")
_chosen: ContextVar[str | None] = ContextVar("microscale_backend", default=None)
chosen_backend = _chosen.get  # It returns the name that `use_backend` has set, or None.


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def _load(name: str) -> Any:
    if name == "triton" and not _has_triton():
        raise ValueError("the backend 'triton' needs that package; run `pip install triton`")
    return importlib.import_module(f".{name}", __name__)


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's operations on "reference" (plain PyTorch), "cpu" or "triton"."""
    if name not in _NAMES:
        raise ValueError(f"unknown backend {name!r}; the backends are {', '.join(_NAMES)}")
    _load(name)
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def backend_for(device: torch.device, *operands: Operand | Format | None) -> Backend:
    """Returns the backend for a call on `device`. `operands` are the call's tensors and formats."""
    name = _chosen.get()
    # Test the usual case first. Comparing devices is faster than reading device.type.
    is_default_cpu = name is None and (device is CPU or device == CPU)
    backend: Backend = _load("cpu") if is_default_cpu else _for_device(name, device)
    for operand in operands:
        format = format_of(operand) if isinstance(operand, QuantizedTensor) else operand
        if type(format) is Format and not backend.supports(format):
            warnings.warn(
                f"{backend.describe(device)} has no kernels for {format.name}, so microscale uses "
                "the slow reference backend; use_backend('reference') accepts that in silence",
                stacklevel=1,
            )
            return _load("reference")
    return backend


def _for_device(name: str | None, device: torch.device) -> Backend:
    if name == "reference" or device.type == "meta":
        return _load("reference")
    if name is not None:
        if not _load(name).runs_on(device):
            raise ValueError(f"the tensors are on {device}, where the backend {name!r} cannot run")
        return _load(name)
    if device.type == "cpu":
        return _load("cpu")
    if device.type == "cuda" and _has_triton() and _load("triton").runs_on(device):
        return _load("triton")
    warnings.warn(
        f"microscale has no kernels for {device} (a GPU needs triton, and sm_80 or later), so it "
        "uses the slow reference backend; use_backend('reference') accepts that in silence",
        stacklevel=1,
    )
    return _load("reference")


def kernel_device(name: str) -> torch.device:
    """Returns the device that --device names, or raises if microscale has no kernels for it."""
    if name == "cpu":
        return CPU
    indices = range(torch.cuda.device_count())
    if name in ["cuda"] * bool(indices) + [f"cuda:{index}" for index in indices]:
        device = torch.empty(0, device=name).device
        if _load("triton").runs_on(device):
            return device
    raise ValueError(f"microscale has no kernels for {name!r} on this machine; use --device cpu")


def find_layout(name: str) -> Layout:
    """Returns the layout called `name`, since torch.library ops can take only a layout's name."""
    layouts = _load(name.partition("-")[0]).LAYOUTS
    return next(layout for layout in layouts if layout.name == name)
