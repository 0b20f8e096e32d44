"""Where each choice of an expert lies among the rows that the experts multiply."""

import torch
from torch import Tensor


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
