"""How GGUF stores one of the model's tensors: under which names, in what order and in what form."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ...formats import FORMATS
from ...models.layers import from_moe_order, to_moe_order
from ...tensor import QuantizedTensor
from ..checkpoint import AnyTensor
from ..values import concatenate, take

_Change = Callable[[Any], Any]


@dataclass(frozen=True)
class Layout:
    shapes: dict[str, tuple[int, ...]]  # The pieces in the file, by GGUF name.
    to_file: Callable[[Any], list[Any]] = lambda values: [values]
    to_model: Callable[[list[Any]], Any] = lambda pieces: pieces[0]
    # Runs of this many columns stay together: 0 for whole rows, and 1 if only floats will do.
    run: int = 0
    is_exact: bool = True  # If False, `to_model` undoes `to_file` only to within rounding.

    def keeps_blocks(self, format: str) -> bool:
        return self.run % FORMATS[format].block == 0

    def with_rows(self, order: Tensor) -> "Layout":
        """Row i in the file is the model's row order[i]."""
        return self._then(lambda v: take(v, 0, order), lambda v: take(v, 0, order.argsort()))

    def with_columns(self, order: Tensor, run: int) -> "Layout":
        """The file's i-th run of `run` columns is the model's run order[i]."""
        forward, back = (lambda v: _take_runs(v, order)), (lambda v: _take_runs(v, order.argsort()))
        return self._then(forward, back, run=run)

    def squeezed(self) -> "Layout":
        """Drops the first axis of length 1."""
        ((key, shape),) = self.shapes.items()
        axis = shape.index(1)
        shapes = {key: shape[:axis] + shape[axis + 1 :]}
        return self._then(lambda v: v.squeeze(axis), lambda v: v.unsqueeze(axis), 1, shapes=shapes)

    def computed(self, forward: _Change, back: _Change) -> "Layout":
        """Stores a function of the values, computed in float64 and rounded to float32."""
        return self._then(
            lambda v: forward(v.double()).float(),
            lambda v: back(v.double()).float(),
            run=1,
            is_exact=False,
        )

    def _then(self, forward: _Change, back: _Change, run: int = 0, **changes: Any) -> "Layout":
        return replace(
            self,
            to_file=lambda values: [forward(piece) for piece in self.to_file(values)],
            to_model=lambda pieces: self.to_model([back(piece) for piece in pieces]),
            run=math.gcd(self.run, run),
            **changes,
        )


def experts_layout(
    key: str, shape: tuple[int, ...], experts: nn.Module, attribute: str, split: bool
) -> Layout:
    """Experts are [E, N, K] with the gate's rows first. `split` stores gate and up apart."""
    shapes, rows = {key: shape}, shape[1]
    if split and "gate_up" in key:
        rows //= 2
        halves = [key.replace("gate_up", half) for half in ("gate", "up")]
        shapes = dict.fromkeys(halves, (shape[0], rows, *shape[2:]))

    def to_file(values: AnyTensor) -> list[AnyTensor]:
        if isinstance(values, Tensor):
            values = to_moe_order(values, experts, attribute)
        if len(shapes) == 1:
            return [values]
        return [take(values, 1, slice(first, first + rows)) for first in (0, rows)]

    def to_model(pieces: list[AnyTensor]) -> AnyTensor:
        values = concatenate(pieces, 1)
        return from_moe_order(values, experts, attribute) if isinstance(values, Tensor) else values

    return Layout(shapes, to_file, to_model)


def _take_runs(values: AnyTensor, order: Tensor) -> AnyTensor:
    """Reorders equal runs of columns. In a packed tensor each run must hold whole blocks."""

    def reordered(part: Tensor) -> Tensor:
        return torch.index_select(part.unflatten(-1, (len(order), -1)), -2, order).flatten(-2)

    if isinstance(values, Tensor):
        return reordered(values)
    codes, scales = reordered(values.codes), reordered(values.scales)
    return QuantizedTensor(values.format, codes, scales, values.shape, values.global_scale)
