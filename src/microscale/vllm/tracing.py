"""Learns where vLLM's own loader puts each row of each matrix, by running it on stand-ins.

Every architecture in vLLM has its own code to rename, fuse and shard a float checkpoint, and only
some of that code knows any quantized layout. So it is run once, on tensors that have no values,
only the row and column that each element came from. What it copies where is then known for every
format, and for this rank's tensor, expert and pipeline parallelism.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..torch_private import is_in_place, tree_leaves, tree_map_only, wrapper_tensor

aten = torch.ops.aten
_ROW_BITS = 32  # A row's id has its matrix's number above these bits.
_COPIES = (aten.clone, aten._to_copy)
_RESHAPES = (aten.view, aten._unsafe_view)
_MOVES = (aten.cat, aten.stack, aten.index, aten.index_select)


@dataclass
class Placement:
    """The part of one matrix, or stack of matrices, that goes into one of vLLM's parameters.

    Rows are counted with the leading axes flattened, and in `moe`'s order on both sides.
    """

    first_column: int
    # Each tensor is [runs, 3]: the first source row, the first target row, and the length.
    runs: list[Tensor] = field(default_factory=list)

    def rows(self) -> tuple[Tensor, Tensor]:
        """Returns the source rows, and the target row of each."""
        sources, targets, lengths = torch.cat(self.runs).unbind(1)
        steps = torch.arange(int(lengths.sum()))
        steps -= (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
        return sources.repeat_interleave(lengths) + steps, targets.repeat_interleave(
            lengths
        ) + steps


def placement_of(first_column: int, sources: Tensor, targets: Tensor) -> Placement:
    return Placement(first_column, [_runs(sources, targets)])


@dataclass
class Target:
    """One of vLLM's parameters, and what its loader would copy into it."""

    shape: tuple[int, ...]
    is_interleaved: bool = False  # If true, vLLM alternates each expert's gate and up rows.
    # By the source's name. None means that it arrives as anything but runs of whole target rows.
    placements: dict[str, Placement | None] = field(default_factory=dict)


class Tracer:
    def __init__(self, targets: dict[Tensor, Target]) -> None:
        self._targets = {param.untyped_storage(): target for param, target in targets.items()}
        self._names: list[str] = []
        self.elsewhere: set[str] = set()  # The sources that are copied into any other tensor.

    def stand_in(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, arrange: Callable[..., Tensor]
    ) -> Tensor:
        """`shape` is [..., N, K], and `arrange` turns that order into the parameter's own."""
        first, count = len(self._names) << _ROW_BITS, torch.Size(shape[:-1]).numel()
        self._names.append(name)
        rows = arrange(torch.arange(first, first + count).view(*shape[:-1], 1))
        columns = torch.arange(shape[-1])
        indices = torch.broadcast_tensors(
            rows, columns if rows.shape[-1] == 1 else columns[:, None]
        )
        return _StandIn(self, frozenset([name]), indices[0].shape, dtype, indices)

    def record(self, into: Tensor, source: "_StandIn") -> None:
        if (target := self._targets.get(into.untyped_storage())) is None:
            self.elsewhere |= source.names_
            return
        width, found = target.shape[-1], _whole_rows(source)
        is_whole = into.shape == source.shape and into.shape[-1:] == (width,)
        if found is None or not is_whole or into.stride(-1) != 1:
            target.placements |= dict.fromkeys(source.names_)
            return
        ids, first_column = found
        strides, offset = [s // width for s in into.stride()[:-1]], into.storage_offset() // width
        numbers = _row_numbers(target.shape, target.is_interleaved)
        rows, order = numbers.as_strided(into.shape[:-1], strides, offset).flatten().sort()
        runs = _runs(ids.flatten()[order], rows)
        matrices = runs[:, 0] >> _ROW_BITS
        runs[:, 0] &= (1 << _ROW_BITS) - 1
        for number in set(matrices.tolist()):
            name = self._names[number]
            placement = target.placements.setdefault(name, Placement(first_column))
            if placement and placement.first_column == first_column:
                placement.runs.append(runs[matrices == number])
            else:
                target.placements[name] = None


class _StandIn(Tensor):
    """A tensor without values. `indices_` holds the source row and column of each element.

    Both are broadcast, so they take little memory. They are None after any arithmetic.
    """

    tracer_: Tracer
    names_: frozenset[str]
    indices_: Any

    def __new__(
        cls, tracer: Tracer, names: frozenset[str], shape: Any, dtype: torch.dtype, indices: Any
    ) -> "_StandIn":
        self: _StandIn = wrapper_tensor(cls, shape, dtype)
        self.tracer_, self.names_, self.indices_ = tracer, names, indices
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, kind = kwargs or {}, op.overloadpacket
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        own = [tensor for tensor in tensors if isinstance(tensor, cls)]
        tracer, names = own[0].tracer_, frozenset[str]().union(*(t.names_ for t in own))
        if kind is aten.copy_ and not isinstance(args[0], cls):
            tracer.record(args[0], own[0])
            return args[0]
        if is_in_place(op):
            raise NotImplementedError(f"vLLM's loader changes {min(names)} in place, with {op}")
        is_known = all(tensor.indices_ is not None for tensor in own)
        if kind is aten.equal:
            pairs = zip(*(t.indices_ for t in own), strict=True) if is_known else ()
            return is_known and len(own) == 2 and all(a.equal(b) for a, b in pairs)
        if kind in _COPIES:
            dtype = kwargs.get("dtype") or own[0].dtype
            return cls(tracer, names, own[0].shape, dtype, own[0].indices_)

        has_values = any(t.is_floating_point() and not isinstance(t, cls) for t in tensors)
        moves = (op.is_view or kind in _RESHAPES + _MOVES) and op is not aten.view.dtype
        if not moves or not is_known or has_values:
            on_meta = tree_map_only(Tensor, _meta_like, (args, kwargs))
            results = op(*on_meta[0], **on_meta[1])
            return tree_map_only(
                Tensor, lambda t: cls(tracer, names, t.shape, t.dtype, None), results
            )

        # Broadcast indices may not allow a view that the values would.
        op = aten.reshape if kind in _RESHAPES else op
        rows = op(*tree_map_only(cls, lambda t: t.indices_[0], args), **kwargs)
        columns = op(*tree_map_only(cls, lambda t: t.indices_[1], args), **kwargs)
        if isinstance(rows, Tensor):
            return cls(tracer, names, rows.shape, own[0].dtype, (rows, columns))
        pairs = zip(rows, columns, strict=True)
        return [cls(tracer, names, pair[0].shape, own[0].dtype, pair) for pair in pairs]


def _meta_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _whole_rows(source: _StandIn) -> tuple[Tensor, int] | None:
    """Returns the row ids and the first column, if each row is the same run of one source row."""
    if source.indices_ is None or not source.ndim or not source.numel():
        return None
    rows, columns = map(_without_repeats, source.indices_)
    first = int(columns.flatten()[0])
    is_run = (columns == torch.arange(first, first + source.shape[-1])).all()
    return (source.indices_[0][..., 0], first) if is_run and (rows == rows[..., :1]).all() else None


def _without_repeats(tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


@functools.lru_cache(maxsize=4)
def _row_numbers(shape: tuple[int, ...], is_interleaved: bool) -> Tensor:
    """Returns our number for each of vLLM's rows."""
    numbers = torch.arange(torch.Size(shape[:-1]).numel())
    return numbers.view(-1, 2, shape[-2] // 2).mT.flatten() if is_interleaved else numbers


def _runs(sources: Tensor, targets: Tensor) -> Tensor:
    breaks = ((sources.diff() != 1) | (targets.diff() != 1)).nonzero()[:, 0] + 1
    starts = torch.cat([breaks.new_zeros(1), breaks])
    lengths = starts.diff(append=starts.new_tensor([len(sources)]))
    return torch.stack([sources[starts], targets[starts], lengths], 1)
