"""Maps the router's expert ids to ranks and to local indices, on any device."""

import torch
from torch import Tensor


def ranks_needing(ids: Tensor, first_experts: Tensor) -> Tensor:
    """Returns bool [tokens, ranks]: whether each rank holds one of each token's experts."""
    experts = int(first_experts[-1])
    for extreme in torch.stack(ids.aminmax()).tolist() if ids.numel() else ():
        if not -1 <= extreme < experts:
            raise ValueError(f"expert_ids holds {extreme}, outside -1 to {experts - 1}")
    columns = torch.bucketize(ids.long().contiguous(), first_experts.to(ids.device), right=True)
    # Column 0 collects the ids that are -1.
    marks = ids.new_zeros(len(ids), len(first_experts), dtype=torch.bool)
    return marks.scatter_(1, columns, True)[:, 1:]


def find_order(is_needed: Tensor) -> tuple[Tensor, list[int]]:
    """Turns bool [tokens, ranks] into the tokens to send, ordered by rank, and their counts."""
    return is_needed.T.nonzero()[:, 1], is_needed.sum(0).tolist()


def localize(ids: Tensor, experts: range) -> Tensor:
    """Turns global expert ids into indices within `experts`, and any other id into -1."""
    local = ids.long() - experts.start  # PyTorch would wrap a bound to a narrower dtype.
    return local.masked_fill_((local < 0) | (local >= len(experts)), -1)
