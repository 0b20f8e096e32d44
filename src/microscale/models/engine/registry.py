"""Which function binds each module class. Every file in families/ registers its own."""

import contextlib
import functools
import importlib
import pkgutil
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from .patches import code_of, fingerprint

Binder = Callable[..., Any]  # It takes the Builder, the module, and what its parent passes on.
_Function = TypeVar("_Function", bound=Binder)

_binders: dict[str, Binder] = {}


def binds(*classes: str) -> Callable[[_Function], _Function]:
    """Registers a function for these classes, each named by its module's path and its own name.

    "llama.LlamaMLP" is short for "transformers.models.llama.modeling_llama.LlamaMLP".
    """

    def register(function: _Function) -> _Function:
        for name in classes:
            path, _, own = name.rpartition(".")
            path = path if "." in path else f"transformers.models.{path}.modeling_{path}"
            _binders[f"{path}.{own}"] = function
        _by_fingerprint.cache_clear()
        return function

    return register


def binder_of(kind: type) -> Binder | None:
    """Finds the function for this class, or for another of transformers' with the same code."""
    _load_families()
    if found := _binders.get(f"{kind.__module__}.{kind.__name__}"):
        return found
    functions = code_of(kind).functions
    return _by_fingerprint().get(fingerprint(functions)) if functions else None


@functools.cache
def _load_families() -> None:
    package = importlib.import_module(f"{__package__}.families")
    for family in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{family.name}")


@functools.cache
def _by_fingerprint() -> dict[Hashable, Binder]:
    found: dict[Hashable, Binder] = {}
    for name, function in _binders.items():
        path, _, own = name.rpartition(".")
        # An older transformers may lack the class.
        with contextlib.suppress(ImportError, AttributeError):
            if path.startswith("transformers.models."):
                code = code_of(getattr(importlib.import_module(path), own))
                if code.patch is None:
                    found.setdefault(fingerprint(code.functions), function)
    return found
