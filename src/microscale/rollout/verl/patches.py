"""Keeps verl's patches of transformers' classes, which are for training, away from the sampler."""

import functools
import importlib.util
from types import ModuleType

from torch import nn


def shed_patches(model: nn.Module) -> None:
    """Gives each module whose class verl has patched an unpatched copy of that class.

    With `use_fused_kernels`, a model's `forward` returns no logits. The trainer needs that patch
    in the same process, so it cannot be undone.
    """
    modules = list(model.modules())
    patched = set(filter(_is_patched, set(map(type, modules))))
    for module in modules:
        if (kind := type(module)) in patched:
            module.__class__ = getattr(_imported_again(kind.__module__), kind.__name__)


def _is_patched(kind: type) -> bool:
    homes = (getattr(member, "__globals__", {}).get("__name__") for member in vars(kind).values())
    is_stock = kind.__module__.startswith("transformers.models.")
    return is_stock and any(str(home).startswith("verl.") for home in homes)


@functools.cache
def _imported_again(name: str) -> ModuleType:
    """verl keeps no reference to what it replaces, so the file must run once more."""
    spec = importlib.util.find_spec(name)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
