"""Finding each token's ranks, and moving rows: in plain PyTorch, or natively on the CPU."""

from typing import Protocol

from torch import Tensor

from ...backends import CPU, backend_for, reference
from . import portable


class Steps(Protocol):
    def find_route(self, ids: Tensor, firsts: Tensor) -> tuple[Tensor, list[int]]:
        """The tokens that each rank needs, rank by rank, and how many they are for each.

        Rank r has the experts from firsts[r] up to firsts[r + 1]. An id out of range is an error.
        """

    def gather_rows(
        self, source: Tensor, span: slice, picks: Tensor, out: Tensor, first: int
    ) -> None:
        """Of bytes: out[i, first:] starts with source[picks[i], span]. `out` is contiguous."""

    def sort_choices(self, rows: Tensor, span: slice, experts: range) -> tuple[Tensor, ...]:
        """Orders the int32 ids in rows[:, span] that name one of `experts`: by id, then by row.

        Gives each such choice's row; every choice's place in that order, or -1; and each expert's
        count and end.
        """


def steps_for(tensor: Tensor) -> Steps:
    if not tensor.is_cpu or backend_for(CPU) is reference:
        return portable
    from . import native  # not before, since a GPU machine need not have the native core

    return native
