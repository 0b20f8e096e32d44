"""Finds hooks and monkey patches, which only the model's own forward pass would run."""

import sys
from typing import Any

from torch import nn

from ...torch_private import forward_hooks, has_global_hooks
from ...transformers_private import attention_implementation
from ..distributed import DistributedExperts
from ..modules import PackedLinear

_TORCH_MODULES = (nn.Linear, nn.Embedding, nn.ModuleList, nn.SiLU, nn.Tanh, nn.ReLU, nn.Sigmoid)
_SHARED_FILES = ("transformers.activations", PackedLinear.__module__, DistributedExperts.__module__)
_LIBRARIES = ("torch.", "transformers.", "kernels.", "microscale.")
# Functions that a forward pass calls, with the module that defines each (None: the model's own).
_FUNCTIONS = {
    "apply_rotary_pos_emb": None,
    "rotate_half": None,
    "repeat_kv": None,
    "eager_attention_forward": None,
    "create_causal_mask": "transformers.masking_utils",
    "create_sliding_window_causal_mask": "transformers.masking_utils",
}


def find_patch(model: Any) -> str | None:
    """Describes how this model's code differs from stock transformers, or returns None."""
    home = type(model).__module__
    if has_global_hooks():
        return "hooks are attached"
    names: dict[type, str] = {}
    for name, module in model.named_modules():
        if "forward" in vars(module) or not all(map(_only_records, forward_hooks(module))):
            return "hooks are attached"
        names.setdefault(type(module), name)
    for kind, name in names.items():
        if kind not in _TORCH_MODULES and kind.__module__ not in (home, *_SHARED_FILES):
            return f"{name} is a {kind.__name__}"
        for method in ("forward", "__call__"):
            owner = next(base for base in kind.__mro__ if method in vars(base))
            if not _is_stock(vars(owner)[method], owner.__module__):
                return f"{kind.__name__}.{method} is replaced"
    functions = vars(sys.modules[home])
    for name, file in _FUNCTIONS.items():
        if name in functions and not _is_stock(functions[name], file or home):
            return f"{name} is replaced"
    return _find_custom_attention(attention_implementation(model.config))


def _find_custom_attention(name: str | None) -> str | None:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    for registry in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS):
        if name in registry and not _is_stock(registry[name], "transformers."):
            return f"its attention is a custom {name!r}"
    return None


def _is_stock(function: Any, file: str) -> bool:
    """Whether `file` defines the function, and only the libraries' own decorators wrap it."""
    if isinstance(function, nn.Module):  # The `kernels` package wraps some functions as modules.
        return type(function).__module__ == file
    # functools.wraps copies a function's __module__, but not its globals.
    source = str(getattr(function, "__globals__", {}).get("__name__"))
    if hasattr(function, "__wrapped__"):
        return source.startswith(_LIBRARIES) and _is_stock(function.__wrapped__, file)
    return source.startswith(file)


def _only_records(hook: Any) -> bool:
    """Whether this is one of the hooks that transformers leaves after recording hidden states."""
    return str(getattr(hook, "__module__", "")).startswith("transformers.utils.")
