"""Applies to packed tensors those of transformers' weight converters that only move whole rows."""

from typing import Any

from ...formats import FORMATS
from ..checkpoint import LazyTensor
from ..values import concatenate


def convert_packed(name: str, rule: Any, parts: dict[str, LazyTensor]) -> LazyTensor:
    """Makes the parameter `name` of `parts`, which are by key and in the order of the rule."""
    from transformers.core_model_loading import Concatenate, Transpose

    (operation, *more), (first, *others) = rule.operations, parts.values()
    is_alike = all((o.format, o.shape[1:]) == (first.format, first.shape[1:]) for o in others)
    if not more and is_alike and len(parts) == len(rule.source_patterns):
        # Readers give a packed stack as [E, N, K] already, whichever way the parameter lies.
        if type(operation) is Transpose and len(first.shape) == 3 and not others:
            return first
        if type(operation) is Concatenate and operation.dim == 0 and len(first.shape) == 2:
            return _joined([first, *others])
    key = next(key for key, stored in parts.items() if stored.is_packed)
    raise ValueError(f"microscale cannot make {name} of the quantized {key}")


def _joined(matrices: list[LazyTensor]) -> LazyTensor:
    format = FORMATS[matrices[0].format]
    if any(matrix.shape[0] % format.block_rows for matrix in matrices):
        format = format.by_rows()
    shape = (sum(matrix.shape[0] for matrix in matrices), matrices[0].shape[1])
    nbytes = sum(matrix.nbytes for matrix in matrices)
    return LazyTensor(
        shape, format.name, nbytes, lambda: concatenate([m.read() for m in matrices], 0)
    )
