"""The routing steps of an expert-parallel dispatch, in plain PyTorch."""

import torch
from torch import Tensor

from ...numerics.expert_ids import find_order, localize, ranks_needing


def find_route(ids: Tensor, first_experts: Tensor) -> tuple[Tensor, list[int]]:
    return find_order(ranks_needing(ids, first_experts))


def gather_rows(source: Tensor, span: slice, source_rows: Tensor, out: Tensor, first: int) -> None:
    target = out[:, first : first + span.stop - span.start]
    torch.index_select(source[:, span], 0, source_rows, out=target)


def sort_choices(rows: Tensor, span: slice, experts: range) -> tuple[Tensor, ...]:
    top_k = (span.stop - span.start) // torch.int32.itemsize
    flat = localize(rows[:, span].flatten().clone().view(torch.int32), experts)
    order = flat.argsort(stable=True)
    counts = (flat + 1).bincount(minlength=len(experts) + 1)
    skipped = int(counts[0])
    positions = torch.empty_like(order).scatter_(
        0, order, torch.arange(len(flat), device=flat.device)
    )
    positions = (positions - skipped).clamp_(min=-1).view(len(rows), top_k)
    return order[skipped:] // max(top_k, 1), positions, counts[1:], counts[1:].cumsum(0)
