"""DeepEP's normal mode, which delivers one row for each token and destination rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ...arguments import INDEX_DTYPES, check_device, check_rank, check_shape, check_tensor
from ...numerics.expert_ids import find_order, localize
from ...parallel.communicator import Communicator, Pending
from ...parallel.handshake import Call
from ...parallel.messages import Message
from ...parallel.partition import ExpertPartition, Route, send, send_back
from ._endpoint import Endpoint, Handle, make_handle, state_of

Bias = Tensor | tuple[Tensor, Tensor] | None


@dataclass(frozen=True)
class _Delivery:
    route: Route
    rows: int  # the rows received, or `num_worst_tokens` if they were padded to that


def count_tokens(partition: ExpertPartition, topk_idx: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the tokens for each rank and for each expert, and whether each goes to each rank."""
    check_tensor("topk_idx", topk_idx, INDEX_DTYPES)
    # An id out of range is left for dispatch, which reports it on every rank.
    ids = localize(topk_idx, range(partition.experts))
    is_token_in_rank = partition.ranks_needing(ids).contiguous()
    per_expert = (ids.flatten() + 1).bincount(minlength=partition.experts + 1)[1:]
    return is_token_in_rank.sum(0).int(), per_expert.int(), is_token_in_rank


def dispatch(
    endpoint: Endpoint,
    call: Call,
    x: Any,
    is_token_in_rank: Tensor | None,
    per_expert: Tensor | None,
    topk_idx: Tensor | None,
    topk_weights: Tensor | None,
    alignment: int,
    worst: int,
) -> tuple[Any, Tensor | None, Tensor | None, list[int], Handle]:
    comm, sent = endpoint.comm, None
    with call.deferring_errors():
        if is_token_in_rank is None or per_expert is None:
            raise ValueError("dispatch needs a handle, or the results of get_dispatch_layout")
        alignment = _integer("expert_alignment", alignment, 1)
        worst = _integer("num_worst_tokens", worst, 0)
        check_rank("num_tokens_per_expert", per_expert.shape, ["experts"])
        partition, tokens = endpoint.dispatcher(len(per_expert)).partition, len(is_token_in_rank)
        call.settings["number of experts"] = len(per_expert)
        shape = (tokens, comm.world_size)
        check_shape("is_token_in_rank", is_token_in_rank.shape, shape, "for this group")
        parts = _parts(x, [topk_idx, topk_weights], tokens)
        if topk_idx is not None:
            check_tensor("topk_idx", topk_idx, INDEX_DTYPES)
            if topk_weights is not None:
                check_shape("topk_weights", topk_weights.shape, topk_idx.shape, "as topk_idx")
        needs = is_token_in_rank.bool() if topk_idx is None else partition.ranks_needing(topk_idx)
        order, sent = find_order(needs.to(parts[0].device))
        parts.append(torch.arange(tokens, dtype=torch.int32, device=parts[0].device)[:, None])
        message = Message(parts, comm.buffers)
        call.settings["parts of a token"] = message.describe()
    with comm.exclusive(call):
        received = comm.handshake(call, sent)
        assert sent is not None and per_expert is not None
        route = Route(tokens, order, sent, received, comm.next_number())
        arriving = send(comm, "sending the tokens of dispatch", message, route)
        limits, traffic, counts = _exchange_counts(comm, partition, worst, sent, per_expert)
        rows = arriving.wait()
    for rank, (limit, total) in enumerate(zip(limits, traffic.sum(0).tolist(), strict=True)):
        if 0 < limit < total:  # every rank holds the whole matrix, so every rank raises
            raise ValueError(f"rank {rank} gets {total} tokens, over num_worst_tokens of {limit}")

    delivery = _Delivery(route, worst or len(rows))
    *arrived, sources = _unpack(message, rows, len(parts), delivery.rows)
    weights = None if topk_weights is None else arrived.pop()
    ids = None if topk_idx is None else partition.localize(arrived.pop())
    if ids is not None:
        ids[len(rows) :] = -1
        weights = None if weights is None else weights.masked_fill(ids < 0, 0)
    aligned = [] if worst else [-(-count // alignment) * alignment for count in counts]
    # The three fields left as None describe the channels of DeepEP's kernels.
    prefix = traffic.cumsum(0).int().to(rows.device)
    handle = make_handle(delivery, prefix, None, None, sources[:, 0], is_token_in_rank, None)
    return tuple(arrived) if isinstance(x, tuple) else arrived[0], ids, weights, aligned, handle


def dispatch_again(comm: Communicator, call: Call, x: Any, handle: Any) -> Any:
    """Sends new tokens along the route of an earlier dispatch."""
    sent = None
    with call.deferring_errors():
        delivery = state_of(handle, _Delivery, "dispatch")
        parts, sent = _parts(x, [], delivery.route.tokens), delivery.route.sent
        message = Message(parts, comm.buffers)
        call.settings["number of experts"] = "that of a handle"
        call.settings["parts of a token"] = message.describe()
        call.settings["dispatch to repeat"] = delivery.route.number
    with comm.exclusive(call):
        comm.handshake(call, sent)
        rows = send(comm, "sending the tokens of dispatch", message, delivery.route).wait()
    arrived = _unpack(message, rows, len(parts), delivery.rows)
    return tuple(arrived) if isinstance(x, tuple) else arrived[0]


def combine(
    comm: Communicator, call: Call, x: Tensor, handle: Any, topk_weights: Tensor | None, bias: Bias
) -> tuple[Tensor, Tensor | None, Pending[None]]:
    """Starts summing each token's rows on its source rank. The results are filled on waiting."""
    with call.deferring_errors():
        delivery = state_of(handle, _Delivery, "dispatch")
        route, parts = delivery.route, [x] if topk_weights is None else [x, topk_weights]
        if any(part.ndim != 2 or len(part) != delivery.rows for part in parts):
            raise ValueError(f"x and topk_weights must have the {delivery.rows} rows that came")
        for part in parts:
            check_device("x or topk_weights", part.device, "the handle", route.order.device)
        biases = checked_biases(bias, route.tokens, x)
        call.settings["parts of a token"] = Message(parts, comm.buffers).describe()
        call.settings["dispatch to combine"] = route.number
    with comm.exclusive(call):
        comm.handshake(call)
        arriving = [send_back(comm, part[: sum(route.received)], route) for part in parts]
    results = [part.new_empty(route.tokens, part.shape[1]) for part in parts]

    def finish() -> None:
        totals = [pending.wait() for pending in arriving]
        totals[0] = sum(biases, totals[0])
        for result, total in zip(results, totals, strict=True):
            result.copy_(total)

    return results[0], None if topk_weights is None else results[1], Pending(finish)


def checked_biases(bias: Bias, tokens: int, x: Tensor) -> list[Tensor]:
    biases = [term for term in (bias if isinstance(bias, tuple) else (bias,)) if term is not None]
    shape = (tokens, x.shape[-1])
    for term in biases:
        check_device("bias", term.device, "x", x.device)
        sizes = zip(term.shape[::-1], shape[::-1], strict=False)
        if term.ndim > 2 or any(size not in (1, full) for size, full in sizes):
            check_shape("bias", term.shape, shape, "as the result")
    return biases


def _integer(name: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or not least <= int(value) < 2**31:
        raise ValueError(f"{name} is {value!r}, but must be an integer from {least} up")
    return int(value)


def _parts(x: Any, extras: Sequence[Tensor | None], tokens: int) -> list[Tensor]:
    parts = [*(x if isinstance(x, tuple) else [x]), *(part for part in extras if part is not None)]
    if any(not isinstance(part, Tensor) or part.ndim != 2 or len(part) != tokens for part in parts):
        raise ValueError(f"x, topk_idx and topk_weights must each have {tokens} rows")
    for part in parts:
        check_device("a scale, topk_idx or topk_weights", part.device, "x", parts[0].device)
    return parts


def _unpack(message: Message, rows: Tensor, parts: int, size: int) -> list[Tensor]:
    """Returns each part of the received rows, padded with zeros to `size` rows."""
    if size > len(rows):
        rows = torch.cat([rows, rows.new_zeros(size - len(rows), rows.shape[1])])
    return [message.part(rows, index) for index in range(parts)]


def _exchange_counts(
    comm: Communicator, partition: ExpertPartition, worst: int, sent: list[int], per_expert: Tensor
) -> tuple[list[int], Tensor, list[int]]:
    """Returns each rank's `worst`, the tokens from rank i to j, and those for each local expert."""
    counts, ranks = per_expert.long().tolist(), comm.world_size
    messages = [[worst, *sent, *counts[own.start : own.stop]] for own in partition.expert_ranges]
    column = torch.tensor([n for message in messages for n in message], device=comm.device)[:, None]
    sizes = [len(message) for message in messages]
    arriving = comm.all_to_all("sending counts", column, sizes, [sizes[comm.rank]] * ranks)
    table = arriving.wait().cpu().view(ranks, sizes[comm.rank])
    return table[:, 0].tolist(), table[:, 1 : 1 + ranks], table[:, 1 + ranks :].sum(0).tolist()
