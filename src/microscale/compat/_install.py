"""Puts our modules and operators under the other projects' names."""

import contextlib
import functools
import importlib
import importlib.util
import pkgutil
import sys
from types import ModuleType

import torch

from . import mslk

_DEEP_EP = {"deepep": "deep_ep", "ascend": "deep_ep_ascend"}

_OPERANDS = "Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale"
_OUTPUT = "Tensor(a!)? output=None"
_MSLK_SCHEMAS = {
    "mx8mx4bf16": f"({_OPERANDS}, {_OUTPUT}) -> Tensor",
    "mx8mx4bf16_grouped_mm": f"({_OPERANDS}, Tensor offsets, {_OUTPUT}) -> Tensor",
}


def install(layout: str | None, force: bool) -> list[str]:
    if layout is None:
        present = getattr(sys.modules.get("deep_ep"), "__name__", "")
        layout = "ascend" if present == f"{__package__}.{_DEEP_EP['ascend']}" else "deepep"
    if layout not in _DEEP_EP:
        raise ValueError(f"layout is {layout!r}, but must be {' or '.join(map(repr, _DEEP_EP))}")
    installed = []
    for name, own in (("deep_gemm", "deep_gemm"), ("deep_ep", _DEEP_EP[layout])):
        if force or not _is_real(name):
            _alias(name, importlib.import_module(f".{own}", __package__))
            if name == "deep_ep":  # Both projects' callers import from these too.
                package = sys.modules[name]
                utils = importlib.import_module(".deep_ep.utils", __package__)
                for child, module in (("buffer", package), ("utils", utils)):
                    sys.modules[f"deep_ep.{child}"] = module
                    setattr(package, child, module)
            installed.append(name)
    is_real = _is_real("mslk") or any(hasattr(torch.ops.mslk, name) for name in _MSLK_SCHEMAS)
    if force or not is_real or _register_mslk.cache_info().currsize:
        _register_mslk()
        installed.append("mslk")
    return installed


def _is_real(name: str) -> bool:
    """Whether importing `name` would give a module that is not ours."""
    if (module := sys.modules.get(name)) is not None:
        return not getattr(module, "__name__", "").startswith(f"{__package__}.")
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.origin is not None  # A bare folder has no origin.


def _alias(name: str, module: ModuleType) -> None:
    """Aliases submodules too, since a second import would give each its own settings."""
    modules = {name: module}
    for found in pkgutil.walk_packages(vars(module).get("__path__", []), f"{module.__name__}."):
        modules[name + found.name.removeprefix(module.__name__)] = importlib.import_module(
            found.name
        )
    for loaded in [loaded for loaded in sys.modules if loaded.startswith(f"{name}.")]:
        del sys.modules[loaded]
    sys.modules.update(modules)


@functools.cache  # The operators last as long as the library object does.
def _register_mslk() -> torch.library.Library:
    # A real MSLK goes first, since it could not load once its operators' names were taken.
    if _is_real("mslk"):
        with contextlib.suppress(ImportError, OSError):
            importlib.import_module("mslk")
    library = torch.library.Library("mslk", "FRAGMENT")
    for name, schema in _MSLK_SCHEMAS.items():
        if hasattr(torch.ops.mslk, name):
            keys = ["CPU", "CUDA"]
        else:
            # Tracing goes through a composite operator to our own, which have shape functions.
            library.define(name + schema)
            keys = ["CompositeImplicitAutograd"]
        for key in keys:
            library.impl(name, getattr(mslk, name), key, allow_override=True)
    return library
