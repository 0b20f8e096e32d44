"""Microscaling number formats for mixture-of-experts models in PyTorch.

The names in `__all__` are the public interface, together with those of `microscale.hf`,
`microscale.parallel`, `microscale.rollout` and `microscale.compat`. Each loads what it needs on
first use, so importing this package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .accuracy.comparison import compare
    from .backends import use_backend
    from .checkpoints.saving import save
    from .models.generation import generate, stream
    from .models.recipe import Recipe
    from .models.summary import summary
    from .ops.codec import dequantize, prepare, quantize
    from .ops.experts import moe
    from .ops.matmul import grouped_linear, linear, masked_linear
    from .tensor import QuantizedTensor
    from .verbs import load, quantize_model

__all__ = [
    "QuantizedTensor",
    "Recipe",
    "compare",
    "dequantize",
    "generate",
    "grouped_linear",
    "linear",
    "load",
    "masked_linear",
    "moe",
    "prepare",
    "quantize",
    "quantize_model",
    "save",
    "stream",
    "summary",
    "use_backend",
]

_MODULES = {
    "QuantizedTensor": "tensor",
    "Recipe": "models.recipe",
    "compare": "accuracy.comparison",
    "dequantize": "ops.codec",
    "generate": "models.generation",
    "grouped_linear": "ops.matmul",
    "linear": "ops.matmul",
    "load": "verbs",
    "masked_linear": "ops.matmul",
    "moe": "ops.experts",
    "prepare": "ops.codec",
    "quantize": "ops.codec",
    "quantize_model": "verbs",
    "save": "checkpoints.saving",
    "stream": "models.generation",
    "summary": "models.summary",
    "use_backend": "backends",
}

if not TYPE_CHECKING:  # hidden, so that type checkers still report misspelt names

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'microscale' has no attribute {name!r}")
        value = getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
