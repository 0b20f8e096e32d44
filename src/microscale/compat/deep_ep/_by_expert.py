"""Dispatch with one row for each token and expert, and the weighted combine that follows it.

DeepEP's low-latency mode pads each expert's rows. The Ascend port leaves no gaps, in both modes.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...arguments import INDEX_DTYPES, check_device, check_rank, check_shape, check_tensor
from ...ops.checks import check_range
from ...parallel.communicator import Pending
from ...parallel.dispatcher import Routed, TokenDispatcher, check_floats, check_routing_weights
from ...parallel.handshake import Call
from ._endpoint import Endpoint, state_of


@dataclass(frozen=True)
class Delivery:
    dispatcher: TokenDispatcher
    routed: Pending[Routed]


def check_tokens(x: Any, capacity: Any, call: Call) -> None:
    """Checks a low-latency dispatch's tokens against its capacity."""
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type(x).__name__}, but must be a torch.Tensor")
    check_rank("x", x.shape, ["tokens", "hidden"])
    if not isinstance(capacity, int) or capacity < 1:
        raise ValueError(f"capacity is {capacity!r}, but must be an integer from 1 up")
    if len(x) > capacity:
        raise ValueError(f"x has {len(x)} tokens, over the capacity of {capacity}")
    call.settings |= {"hidden size": x.shape[1], "capacity per rank": capacity}


def start_dispatch(
    endpoint: Endpoint,
    call: Call,
    parts: list[Tensor],
    topk_idx: Tensor,
    capacity: int,
    experts: int,
    stats: Tensor | None,
    is_padded: bool,
) -> tuple[list[Tensor], Tensor, Delivery]:
    """Starts a low-latency dispatch, and returns the tensors that waiting for it will fill.

    They are `parts` as received, and each row's origin: source rank * capacity + token index.
    """
    comm = endpoint.comm
    with call.deferring_errors():
        _check_ids(topk_idx, experts, is_padded)
        first, device = comm.rank * capacity, parts[0].device
        origins = torch.arange(first, first + len(parts[0]), dtype=torch.int32, device=device)
        parts = [*parts, origins[:, None]]
        kind = [(part.dtype, part.shape[1]) for part in parts]
        dispatcher = endpoint.dispatcher(experts, capacity if is_padded else None, *kind)
        local, rows = len(dispatcher.partition.local_experts), comm.world_size * capacity
        if stats is not None:
            name = "cumulative_local_expert_recv_stats"
            check_shape(name, stats.shape, (local,), "for this rank's experts")
            check_device(name, stats.device, "x", device)
        shape = (local, rows) if is_padded else (rows * min(topk_idx.shape[1], local),)
        # Each buffer has the extra row that absorbs discarded writes.
        sizes = [(math.prod(shape) + 1, width * dtype.itemsize) for dtype, width in kind]
        buffers = [comm.buffers.bytes(size, device) for size in sizes]
    endpoint.raise_if_failed(call)

    def count(routed: Routed) -> Routed:
        if stats is not None:
            stats.add_(routed.counts)
        return routed

    arriving = dispatcher.dispatch(call, parts, topk_idx, outs=buffers)._then(count)
    *results, origins = (
        buffer[:-1].view(dtype).view(*shape, width)
        for buffer, (dtype, width) in zip(buffers, kind, strict=True)
    )
    return results, origins[..., 0], Delivery(dispatcher, arriving)


def _check_ids(ids: Tensor, experts: int, is_padded: bool) -> None:
    check_tensor("topk_idx", ids, INDEX_DTYPES)
    check_rank("topk_idx", ids.shape, ["tokens", "k"])
    # The padded layout never reads ids back from a GPU, and skips those that are out of range.
    check_range("topk_idx", ids, -1, experts - 1, "none to the last expert")
    if not is_padded:  # a repeated id would overflow the gapless buffer
        ordered = ids.sort(1).values
        if ((ordered.diff() == 0) & (ordered[:, 1:] >= 0)).any():
            raise ValueError("topk_idx names an expert twice for one token")


def start_combine(
    endpoint: Endpoint,
    call: Call,
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    handle: Any,
    out: Tensor | None,
) -> tuple[Tensor, Pending[Tensor]]:
    """Starts the weighted sum of each token's rows. Waiting fills the tensor that is returned."""
    delivery = None
    with call.deferring_errors():
        delivery = state_of(handle, Delivery, "the matching dispatch")
    if delivery is None:
        endpoint.raise_if_failed(call)
    assert delivery is not None
    routed, outputs, weights = delivery.routed.wait(), x, topk_weights
    with call.deferring_errors():
        check_floats("x", x)
        check_routing_weights(topk_weights, topk_idx.shape, topk_idx.device)
        weights = topk_weights.masked_fill(topk_idx < 0, 0)
        if delivery.dispatcher.capacity is None:
            outputs = x[: int(routed.counts.sum())]
        if out is not None:  # it may have more rows than there are tokens
            check_floats("out", out)
            check_shape("out", out[: len(weights)].shape, (len(weights), x.shape[-1]), "at least")
    arriving = delivery.dispatcher.combine(call, outputs, routed, weights)
    result = x.new_empty(len(topk_idx), x.shape[-1]) if out is None else out
    return result, arriving._then(lambda total: result[: len(total)].copy_(total))
