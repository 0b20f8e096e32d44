"""Which rank holds which experts, and the route of a dispatch's tokens there and back.

A route here is a list of rows to send. For the MoE router, see `models/layers.py`.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from ..backends import backend_for
from ..numerics.expert_ids import localize, ranks_needing
from .communicator import Communicator, Pending
from .messages import Message


class ExpertPartition:
    """Gives each rank a contiguous range of experts. The first ranks take any remainder."""

    def __init__(self, experts: int, rank: int, ranks: int) -> None:
        each, over = divmod(experts, ranks)
        first_experts = [other * each + min(other, over) for other in range(ranks + 1)]
        # expert_ranges[r] holds the ids of rank r's experts.
        self.expert_ranges = [range(*ends) for ends in itertools.pairwise(first_experts)]
        self.experts, self.local_experts = experts, self.expert_ranges[rank]
        self._first_experts = torch.tensor(first_experts, device="cpu")

    def find_route(self, ids: Tensor) -> tuple[Tensor, list[int]]:
        """Returns the token indices to send for expert ids [T, k], and the count for each rank."""
        return backend_for(ids.device).find_route(ids, self._first_experts)

    def ranks_needing(self, ids: Tensor) -> Tensor:
        return ranks_needing(ids, self._first_experts)

    def localize(self, ids: Tensor) -> Tensor:
        return localize(ids, self.local_experts)

    def any_invalid(self, ids: Tensor) -> Tensor:
        return ((ids < -1) | (ids >= self.experts)).any()


@dataclass(frozen=True)
class Route:
    tokens: int
    order: Tensor  # the token index of each row sent, sorted by destination rank, then by token
    sent: list[int]  # the number of rows sent to each rank
    received: list[int]
    number: int  # the dispatch's sequence number, which is the same on every rank


def send(comm: Communicator, phase: str, message: Message, route: Route) -> Pending[Tensor]:
    """Starts the dispatch all-to-all. Rows arrive ordered by source rank, then by token."""
    return comm.all_to_all(phase, message.pack(route.order), route.sent, route.received)


def send_back(comm: Communicator, rows: Tensor, route: Route) -> Pending[Tensor]:
    """Starts the combine all-to-all, and sums each token's rows in float32, in order of rank."""

    def add(returned: Tensor) -> Tensor:
        total = returned.new_zeros(route.tokens, returned.shape[1], dtype=torch.float32)
        # No token appears twice in one rank's rows, so the order of summation is fixed.
        by_rank = zip(route.order.split(route.sent), returned.split(route.sent), strict=True)
        for tokens, part in by_rank:
            total.index_add_(0, tokens, part.float())
        return total

    return comm.all_to_all("sending results back", rows, route.received, route.sent)._then(add)


def weighted_sum(outputs: Tensor, slots: Tensor, weights: Tensor, can_sync: bool) -> Tensor:
    """Sums weights[row, j] * outputs[slots[row, j]] over j, and skips slots of -1."""
    total = outputs.new_zeros(len(slots), outputs.shape[1], dtype=torch.float32)
    for slot, weight in zip(slots.unbind(1), weights.unbind(1), strict=True):
        if can_sync:
            rows = (slot >= 0).nonzero()[:, 0]
            total.index_add_(0, rows, outputs.index_select(0, slot[rows]) * weight[rows, None])
        elif len(outputs):  # padding rows may hold NaN, so they are masked and not multiplied by 0
            term = outputs.index_select(0, slot.clamp(min=0)) * weight[:, None]
            total += term.masked_fill_((slot < 0)[:, None], 0)
    return total


def padded_slots(local_ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Returns each id's row (or -1) in the [experts * T] padded layout, and each expert's count.

    `local_ids` is [T, k]. The host does not synchronize with the device.
    """
    rows, columns = len(local_ids), local_ids + 1
    is_chosen = local_ids.new_zeros(rows, experts + 1).scatter_(1, columns, 1)
    ends = is_chosen.cumsum(0)
    slots = local_ids * rows + ends.gather(1, columns) - 1
    return slots.masked_fill_(local_ids < 0, -1), ends[-1, 1:]
