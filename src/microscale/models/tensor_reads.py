"""Handles models that use a packed weight as a tensor, instead of calling its layer.

Mamba's mixers compute `dt_proj.weight @ x`, and fused losses slice the head's weight. Matmuls run
packed, and indexing dequantizes only the rows it needs. Other reads dequantize the whole weight
with a warning, and writes are refused.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..ops.codec import decode
from ..ops.matmul import linear
from ..tensor import QuantizedTensor
from ..torch_private import (
    is_alias,
    tree_leaves,
    tree_map_only,
    with_own_buffers,
    without_subclass_dispatch,
)

# Only these tensor attributes are forwarded, since libraries probe modules with hasattr.
_READS = {"T", "mT", "t", "transpose", "permute", "view", "reshape", "flatten", "unsqueeze"}
_READS |= {"split", "chunk", "narrow", "index_select", "index_copy", "clamp", "abs", "norm"}
_READS |= {"sum", "mean", "clone", "contiguous", "detach"}
_MATMULS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)
_ASSIGNMENTS = {"__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class TensorReads(nn.Module):
    """The base class of PackedWeight, which lets the module stand in for a read-only tensor."""

    tensor: QuantizedTensor
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return self.tensor.shape

    @property
    def device(self) -> torch.device:
        return self.tensor.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._expanded(), name) if name in _READS else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        # nn.Module would store `data` or `requires_grad` as a new attribute, with no effect.
        if name == "data" or (name == "requires_grad" and value):
            _refuse_write(f"setting its {name}")
        super().__setattr__(name, value)

    # nn.Module casts in place but a tensor returns a copy, so these methods cast a shallow copy.

    def to(self, *arguments: Any, **options: Any) -> Any:
        dtype = torch.empty(0, dtype=self.dtype, device=self.device).to(*arguments, **options).dtype
        return nn.Module.to(self if dtype == self.dtype else self._alias(), *arguments, **options)

    def type(self, dst_type: Any) -> Any:
        return self.to(dst_type)

    def float(self) -> Any:
        return self.to(torch.float32)

    def half(self) -> Any:
        return self.to(torch.float16)

    def bfloat16(self) -> Any:
        return self.to(torch.bfloat16)

    def _alias(self) -> "TensorReads":
        return with_own_buffers(self, clone=False)

    def __matmul__(self, other: Tensor) -> Tensor:
        return torch.matmul(self, other)  # type: ignore[arg-type]

    def __mul__(self, other: Any) -> Tensor:
        return self._expanded() * other

    def __pow__(self, other: Any) -> Tensor:
        return self._expanded() ** other

    def __getitem__(self, index: Any) -> Tensor:
        if self.ndim == 2 and isinstance(index, int | slice | list | Tensor):
            rows = torch.arange(self.shape[0], device=self.device)[index]
            return decode(self.tensor, rows, self.dtype).as_subclass(_Copy)
        if isinstance(index, tuple) and len(index) == self.ndim == 2:
            rows, columns = index
            if isinstance(rows, int) and isinstance(columns, slice):
                return self[rows][columns]
        return self._expanded()[index]

    __iter__ = None  # otherwise __getitem__ would make this module iterable

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        options = options or {}
        if function is nn.functional.linear:
            return _linear(*arguments, **options)
        if function in _MATMULS and not options:
            weight, x = arguments
            if isinstance(x, Tensor) and weight.ndim == 2:
                return _linear(x, weight) if x.ndim == 1 else _linear(x.mT, weight).mT
        return _read_only(function, arguments, options)

    def _expanded(self) -> Tensor:
        warnings.warn(
            f"a packed weight of shape {list(self.shape)} is read as a tensor, so each such read "
            "expands it to floats; a recipe's overrides can leave its layer unpacked",
            stacklevel=1,
        )
        return decode(self.tensor, None, self.dtype).as_subclass(_Copy)


class _Copy(Tensor):
    """Dequantized values or a view of them. Writes are refused: they would not reach the weight."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        return _read_only(function, arguments, options or {})


def _linear(input: Any, weight: Any, bias: Tensor | None = None) -> Tensor:
    if isinstance(input, Tensor) and weight.ndim == 2:
        return linear(input, weight.tensor, bias)
    return _read_only(nn.functional.linear, (input, weight, bias), {})


def _read_only(function: Callable[..., Any], arguments: Sequence[Any], options: Any) -> Any:
    name = getattr(function, "__name__", "")
    in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
    # The functions of torch.nn.init pass their tensor by keyword.
    targets = [options.get("out"), [*arguments, options.get("tensor")][0] if in_place else None]
    if any(isinstance(target, TensorReads | _Copy) for target in tree_leaves(targets)):
        _refuse_write(name)
    arguments, options = tree_map_only(TensorReads, TensorReads._expanded, (arguments, options))
    copies = [value for value in tree_leaves((arguments, options)) if isinstance(value, _Copy)]

    def guarded(result: Tensor) -> Tensor:
        is_view = any(is_alias(result, source) for source in copies)
        return result.as_subclass(_Copy) if is_view else result

    with without_subclass_dispatch():
        return tree_map_only(Tensor, guarded, function(*arguments, **options))


def _refuse_write(operation: str) -> NoReturn:
    raise RuntimeError(
        f"a packed weight is frozen, so {operation} cannot change it; change the original model "
        "and quantize that, or leave this layer unpacked with a recipe's overrides"
    )
