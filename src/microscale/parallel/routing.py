"""Which rank holds which experts."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from ..backends import backend_for
from ..backends.reference.routing import localize, ranks_needing
from .communicator import Communicator, Pending
from .messages import Message


class ExpertPartition:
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
        return backend_for(ids.device).find_route(ids, self._firsts)

    def ranks_needing(self, ids: Tensor) -> Tensor:
        return ranks_needing(ids, self._firsts)

    def localize(self, ids: Tensor) -> Tensor:
        return localize(ids, self.own)

    def any_invalid(self, ids: Tensor) -> Tensor:
        return ((ids < -1) | (ids >= self.experts)).any()


@dataclass(frozen=True)
class Route:
    tokens: int
    order: Tensor  # the token of each row that is sent: by rank, then by token
    sent: list[int]  # rows, for each rank
    received: list[int]
    number: int  # of the dispatch, the same on every rank


def send(comm: Communicator, phase: str, message: Message, route: Route) -> Pending[Tensor]:
    """The rows come by source rank, then by token."""
    return comm.all_to_all(phase, message.pack(route.order), route.sent, route.received)


def send_back(comm: Communicator, phase: str, rows: Tensor, route: Route) -> Pending[Tensor]:
    """Gives each token the float32 sum of what the ranks made of it, added in order of rank."""

    def add(returned: Tensor) -> Tensor:
        total = returned.new_zeros(route.tokens, returned.shape[1], dtype=torch.float32)
        for tokens, part in zip(
            route.order.split(route.sent), returned.split(route.sent), strict=True
        ):
            total.index_add_(0, tokens, part.float())  # no token comes twice, so the order is fixed
        return total

    return comm.all_to_all(phase, rows, route.received, route.sent)._then(add)


def weighted_sum(outputs: Tensor, places: Tensor, weights: Tensor, reads_back: bool) -> Tensor:
    """For each row, the sum over j of weights[row, j] * outputs[places[row, j]], skipping -1."""
    total = outputs.new_zeros(len(places), outputs.shape[1], dtype=torch.float32)
    for place, weight in zip(places.unbind(1), weights.unbind(1), strict=True):
        if reads_back:
            rows = (place >= 0).nonzero()[:, 0]
            total.index_add_(0, rows, outputs.index_select(0, place[rows]) * weight[rows, None])
        elif len(outputs):  # a row that belongs to no token may hold anything
            term = outputs.index_select(0, place.clamp(min=0)) * weight[:, None]
            total += term.masked_fill_((place < 0)[:, None], 0)
    return total


def padded_places(local_ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Each choice's row in [experts * rows] or -1, and each expert's count. Reads nothing back."""
    rows, columns = len(local_ids), local_ids + 1
    is_chosen = local_ids.new_zeros(rows, experts + 1).scatter_(1, columns, 1)
    ends = is_chosen.cumsum(0)
    places = local_ids * rows + ends.gather(1, columns) - 1
    return places.masked_fill_(local_ids < 0, -1), ends[-1, 1:]
