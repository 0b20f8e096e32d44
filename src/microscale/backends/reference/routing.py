"""The routing steps of an expert-parallel dispatch, in plain PyTorch."""

import torch
from torch import Tensor


def ranks_needing(ids: Tensor, first_experts: Tensor) -> Tensor:
    """Returns bool [tokens, ranks]: whether each rank holds one of each token's experts."""
    experts = int(first_experts[-1])
    for extreme in torch.stack(ids.aminmax()).tolist() if ids.numel() else ():
        if not -1 <= extreme < experts:
            raise ValueError(f"expert_ids holds {extreme}, outside -1 to {experts - 1}")
    columns = torch.bucketize(ids.long().contiguous(), first_experts.to(ids.device), right=True)
    marks = ids.new_zeros(
        len(ids), len(first_experts), dtype=torch.bool
    )  # Column 0 collects the -1s.
    return marks.scatter_(1, columns, True)[:, 1:]


def find_order(is_needed: Tensor) -> tuple[Tensor, list[int]]:
    return is_needed.T.nonzero()[:, 1], is_needed.sum(0).tolist()


def find_route(ids: Tensor, first_experts: Tensor) -> tuple[Tensor, list[int]]:
    return find_order(ranks_needing(ids, first_experts))


def gather_rows(source: Tensor, span: slice, source_rows: Tensor, out: Tensor, first: int) -> None:
    target = out[:, first : first + span.stop - span.start]
    torch.index_select(source[:, span], 0, source_rows, out=target)


def localize(ids: Tensor, experts: range) -> Tensor:
    """Turns global expert ids into indices within `experts`, and any other id into -1."""
    is_foreign = (ids < experts.start) | (ids >= experts.stop)
    return (ids.long() - experts.start).masked_fill_(is_foreign, -1)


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
