"""Weights that a binding must compute from the model's, cached for as long as those are equal."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...ops.codec import dequantize
from ...tensor import storage
from ...torch_private import tree_leaves
from ..modules import PackedWeight

_cache = WeakIdKeyDictionary()


def derive(function: Callable[..., Any], sources: Sequence[Any]) -> Any:
    """Returns function(*sources), with each packed weight dequantized to float32.

    The sources' bytes are kept and compared, since no counter sees a write through `.data`.
    """
    entries = _cache.setdefault(sources[0], {})
    parts = [part for source in sources for part in _parts(source)]
    held, result = entries.get(function.__code__, ((), None))
    if len(held) != len(parts) or not all(map(_is_equal, held, parts)):
        with torch.no_grad():
            held = [part.clone() if isinstance(part, Tensor) else part for part in parts]
            result = function(*map(_values, sources))
        entries[function.__code__] = held, result
    return result


def forget_derived(source: Any) -> None:
    _cache.pop(source, None)


def expanded_bytes(model: torch.nn.Module) -> int:
    """The memory that bindings hold in float copies of packed weights, and to see those change."""
    packed = (module for module in model.modules() if isinstance(module, PackedWeight))
    held = tree_leaves([list(_cache.get(weight, {}).values()) for weight in packed])
    return sum(part.nbytes for part in held if isinstance(part, Tensor))


def _values(source: Any) -> Any:
    if isinstance(source, PackedWeight):
        return dequantize(source.tensor, torch.float32)
    return source.detach() if isinstance(source, Tensor) else source


def _parts(source: Any) -> list[Any]:
    if not isinstance(source, PackedWeight):
        return [source]
    q = source.tensor
    return [q.format, storage(q).codes, storage(q).scales, q.global_scale]


def _is_equal(one: Any, other: Any) -> bool:
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return type(one) is type(other) and one == other
    if (one.dtype, one.shape, one.device) != (other.dtype, other.shape, other.device):
        return False
    pair = [t.detach().reshape(-1).view(torch.uint8) for t in (one, other)]
    if all(len(t) % 8 == 0 and t.storage_offset() % 8 == 0 for t in pair):
        pair = [t.view(torch.int64) for t in pair]  # torch.equal takes one element at a time.
    return torch.equal(*pair)
