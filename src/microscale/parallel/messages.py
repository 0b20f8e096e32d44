"""A token's parts, such as its codes, scales and expert ids, side by side in one row of bytes."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .buffers import Buffers

_ALIGNMENT = 16


def as_bytes(part: Tensor) -> Tensor:
    """[rows, columns] of any dtype, which may be one that PyTorch cannot index."""
    if part.stride(1) != 1 or part.numel() == 0:
        part = part.clone(memory_format=torch.contiguous_format)
    return part.view(torch.uint8)


class Message:
    def __init__(self, parts: Sequence[Tensor], buffers: Buffers) -> None:
        self._buffers, self._dtypes = buffers, [part.dtype for part in parts]
        self._parts = [as_bytes(part) for part in parts]
        ends = list(itertools.accumulate(part.shape[1] for part in self._parts))
        self._spans = [slice(*pair) for pair in itertools.pairwise([0, *ends])]
        self.width = -(-ends[-1] // _ALIGNMENT) * _ALIGNMENT

    def describe(self) -> str:
        """What the ranks must agree on."""
        widths = [span.stop - span.start for span in self._spans]
        return " ".join(
            f"{str(dtype)[6:]}:{width}" for dtype, width in zip(self._dtypes, widths, strict=True)
        )

    def pack(self, tokens: Tensor) -> Tensor:
        """A row for each of these tokens."""
        rows = self._buffers.bytes((len(tokens), self.width), tokens.device)
        rows[:, self._spans[-1].stop :] = 0
        for part, span in zip(self._parts, self._spans, strict=True):
            torch.index_select(part, 0, tokens, out=rows[:, span])
        self._parts = []  # so that a message on its way holds none of the caller's tensors
        return rows

    def part(
        self, rows: Tensor, index: int, chosen: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """One part of the rows that came, or of those `chosen`, as a tensor of its own."""
        source = rows[:, self._spans[index]]
        out = self._room(len(source if chosen is None else chosen), source, out)
        if chosen is None:
            out.copy_(source)
        else:
            torch.index_select(source, 0, chosen, out=out)
        return out.view(self._dtypes[index])

    def scatter(
        self, rows: Tensor, index: int, places: Tensor, count: int, out: Tensor | None
    ) -> Tensor:
        """`count` rows, of which places[r, j] gets row r's part. A place of `count` is nowhere."""
        source = rows[:, self._spans[index]]
        out = self._room(count + 1, source, out)
        for column in places.unbind(1):
            out.index_copy_(0, column, source)
        return out[:count].view(self._dtypes[index])

    def _room(self, count: int, source: Tensor, out: Tensor | None) -> Tensor:
        return (
            self._buffers.bytes((count, source.shape[1]), source.device)
            if out is None
            else out[:count]
        )
