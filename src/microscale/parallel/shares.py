"""Which rank holds which experts."""

import itertools

import torch
from torch import Tensor

from .steps import portable, steps_for


class Shares:
    """Each rank has a run of the experts, and the first ranks have one more if any are over."""

    def __init__(self, experts: int, rank: int, ranks: int) -> None:
        each, over = divmod(experts, ranks)
        firsts = [other * each + min(other, over) for other in range(ranks + 1)]
        self.runs = [range(*ends) for ends in itertools.pairwise(firsts)]  # by rank
        self.experts, self.own = experts, self.runs[rank]
        self.sizes = [len(run) for run in self.runs]
        self._firsts = torch.tensor(firsts, device="cpu")

    def find_route(self, ids: Tensor) -> tuple[Tensor, list[int]]:
        """A Route's `order` and `sent`."""
        return steps_for(ids).find_route(ids, self._firsts)

    def ranks_needing(self, ids: Tensor) -> Tensor:
        return portable.ranks_needing(ids, self._firsts)

    def localize(self, ids: Tensor) -> Tensor:
        return portable.localize(ids, self.own)

    def any_invalid(self, ids: Tensor) -> Tensor:
        return ((ids < -1) | (ids >= self.experts)).any()
