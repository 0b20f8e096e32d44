"""The way out and back: a token goes once to each rank that needs it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .messages import Message
from .wire import Pending, Wire


@dataclass(frozen=True)
class Route:
    tokens: int
    order: Tensor  # the token of each row that is sent: by rank, then by token
    sent: list[int]  # rows, for each rank
    received: list[int]
    number: int  # of the dispatch, the same on every rank


def send(wire: Wire, phase: str, message: Message, route: Route) -> Pending[Tensor]:
    """The rows come by source rank, then by token."""
    return wire.all_to_all(phase, message.pack(route.order), route.sent, route.received)


def send_back(wire: Wire, phase: str, rows: Tensor, route: Route) -> Pending[Tensor]:
    """Gives each token the float32 sum of what the ranks made of it, added in order of rank."""

    def add(returned: Tensor) -> Tensor:
        total = returned.new_zeros(route.tokens, returned.shape[1], dtype=torch.float32)
        for tokens, part in zip(
            route.order.split(route.sent), returned.split(route.sent), strict=True
        ):
            total.index_add_(0, tokens, part.float())  # no token comes twice, so the order is fixed
        return total

    return wire.all_to_all(phase, rows, route.received, route.sent)._then(add)
