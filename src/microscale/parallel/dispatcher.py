"""Takes a call's tokens to their experts' ranks, and the results back."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..arguments import INDEX_DTYPES, check_device, check_rank, check_shape, check_tensor
from ..formats import Format
from ..tensor import QuantizedTensor
from .calls import Call, check_floats, check_weights, encode
from .communicator import Communicator, Pending
from .messages import Message, as_bytes
from .routing import ExpertPartition, Route, padded_places, send, send_back, weighted_sum

_IDLE = -1  # in place of a count, from a rank that only serves the others


@dataclass(frozen=True)
class Routed:
    """What `dispatch` has brought to this rank's experts: by expert, then source rank, then token.

    Attributes:
        tokens: [rows, H] for `grouped_linear`; with a capacity, [experts, ranks * capacity, H] for
            `masked_linear`, where the rows past an expert's count may hold anything.
        offsets: Where each local expert's rows end.
        counts: How many rows each has.
        invalid: A bool on the device. With a capacity, it is true on every rank if any rank gave
            an id out of range, which was skipped. Without one, that is an error.
    """

    tokens: Any
    offsets: Tensor
    counts: Tensor
    invalid: Tensor
    _route: Route = field(repr=False)
    _places: Tensor = field(repr=False)  # for each choice of each row that came, its row or -1


class TokenDispatcher:
    """Each method is collective, and first lets every rank hear of the others' mistakes."""

    def __init__(
        self, comm: Communicator, experts: int, format: Format | None, capacity: int | None = None
    ) -> None:
        for name, value in (
            ("num_experts", experts),
            ("capacity", 1 if capacity is None else capacity),
        ):
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} is {value!r}, but must be an integer from 1 up")
        self.comm, self.format, self.capacity = comm, format, capacity
        self.partition = ExpertPartition(experts, comm.rank, comm.ranks)
        self.invalid: Tensor | bool = False  # as Routed's, of the last `run_experts`
        self.agreed: dict[str, dict[str, Any]] = {}  # by call, where a GPU is not waited for

    def dispatch(
        self,
        call: Call,
        parts: Sequence[Tensor],
        ids: Tensor,
        rebuild: Callable[[Sequence[Tensor]], Any] = list,
        outs: Sequence[Tensor] = (),
    ) -> Pending[Routed]:
        """`rebuild` makes tokens of their parts. `outs` are bytes for those, with a spare row."""
        with self.comm.exclusive(call):
            message, route, arriving = self._send(call, parts, ids)
        assert arriving is not None
        own = self.partition.own
        rooms: Sequence[Tensor | None] = outs or [None] * len(parts)

        def without_gaps(rows: Tensor) -> Routed:
            picks, places, counts, ends = message.sort_choices(rows, own)
            tokens = [message.part(rows, i, picks, out) for i, out in enumerate(rooms)]
            invalid = rows.new_zeros((), dtype=torch.bool)
            return Routed(rebuild(tokens), ends, counts, invalid, route, places)

        def padded(rows: Tensor) -> Routed:
            given = message.part(rows, -1)
            places, counts = padded_places(self.partition.localize(given), len(own))
            size = len(own) * len(rows)
            targets = places.masked_fill(places < 0, size)
            tokens = [message.scatter(rows, i, targets, size, out) for i, out in enumerate(rooms)]
            tokens = [part.view(len(own), len(rows), part.shape[1]) for part in tokens]
            invalid = self.partition.any_invalid(given)
            return Routed(rebuild(tokens), counts.cumsum(0), counts, invalid, route, places)

        return arriving._then(padded if self.capacity else without_gaps)

    def combine(
        self, call: Call, outputs: Tensor, routed: Routed, weights: Tensor
    ) -> Pending[Tensor]:
        with call.noting_mistakes():
            self._check_results(outputs, routed, weights)
            call.settings |= {
                "width of the outputs": outputs.shape[-1],
                "dtype": str(outputs.dtype),
            }
            call.passing["dispatch to combine"] = routed._route.number
        with self.comm.exclusive(call):
            self._agree(call, getattr(outputs, "device", None))
            route = routed._route
            message = Message([self._padded(weights.float(), 0)], self.comm.buffers)
            came = message.part(send(self.comm, "sending weights", message, route).wait(), 0)
            sums = weighted_sum(outputs.flatten(0, -2), routed._places, came, self.comm.reads_back)
            return self._send_back(sums.to(outputs.dtype), route, outputs.dtype)

    def _check_results(self, outputs: Any, routed: Any, weights: Any) -> None:
        if not isinstance(routed, Routed):
            raise TypeError(f"routed is a {type(routed).__name__}, but must come from dispatch")
        check_floats("outputs", outputs)
        places, width = routed._places, outputs.shape[-1] if outputs.ndim else 1
        rows = (len(routed.counts), len(places)) if self.capacity else (int(routed.counts.sum()),)
        check_shape("outputs", outputs.shape, (*rows, width), "for the routed tokens")
        check_device("outputs", outputs.device, "the routed tokens", places.device)
        check_weights(weights, (routed._route.tokens, places.shape[1]), places.device)

    def run_experts(
        self,
        call: Call,
        x: Tensor | QuantizedTensor,
        ids: Tensor,
        weights: Tensor,
        run: Callable[[Any, Tensor, Tensor], Tensor],
        rehearses: bool = False,
    ) -> Tensor | None:
        """Gives float32, or None if every rank is idle.

        A rehearsal is a run on no tokens, which finds mistakes while all can still hear of them.
        """
        parts: list[Tensor] = []
        with call.noting_mistakes():
            parts, rebuild = encode(x, self.format, call)
            check_tensor("expert_ids", ids, INDEX_DTYPES)
            check_weights(weights, ids.shape, x.device)
            if rehearses:
                run(rebuild([part[:0] for part in parts]), ids[:0], weights[:0])
            parts.append(weights.float())
        with self.comm.exclusive(call):
            message, route, arriving = self._send(call, parts, ids)
            if arriving is None:
                return None
            rows = arriving.wait()
            *tokens, came, given = (message.part(rows, index) for index in range(len(parts) + 1))
            self.invalid = self.partition.any_invalid(given) if self.capacity else False
            sums = run(rebuild(tokens), self.partition.localize(given), came)
            return self._send_back(sums, route, torch.float32).wait()

    def _send(
        self, call: Call, parts: Sequence[Tensor], ids: Tensor
    ) -> tuple[Message, Route, Pending[Tensor] | None]:
        """The ids go along as the last part. Nothing is sent if every rank is idle."""
        comm, experts, counts = self.comm, self.partition.experts, None
        with call.noting_mistakes():
            check_tensor("expert_ids", ids, INDEX_DTYPES)
            check_rank("expert_ids", ids.shape, ["tokens", "k"])
            tokens, top_k = ids.shape
            check_shape("expert_ids", ids.shape, (parts[0].shape[0], top_k), "for the rows of x")
            check_device("expert_ids", ids.device, "x", parts[0].device)
            if self.capacity is None:
                order, counts = self.partition.find_route(ids)
            elif tokens > self.capacity:
                raise ValueError(f"x has {tokens} tokens, over the capacity of {self.capacity}")
            else:  # every place goes to every rank, used or not
                order = torch.arange(self.capacity, device=ids.device).repeat(comm.ranks)
                counts, ids = [self.capacity] * comm.ranks, ids.long().clamp(-2, experts)
            padded = [*(self._padded(part, 0) for part in parts), self._padded(ids.int(), -1)]
            message = Message(padded, comm.buffers)
            call.settings |= {"number of experts": experts, "capacity": self.capacity}
            call.settings |= {"k": top_k, "parts of a token": message.describe()}
        told = [_IDLE] * comm.ranks if call.is_idle else counts
        rows: list[Tensor] = []  # packed while the agreement is on its way
        heard = self._agree(
            call, getattr(ids, "device", None), told, lambda: rows.append(message.pack(order))
        )
        assert counts is not None
        route = Route(tokens, order, counts, [max(count, 0) for count in heard], comm.next_number())
        if all(count == _IDLE for count in heard):
            return message, route, None
        phase = f"sending the tokens of {call.name}"
        return message, route, comm.all_to_all(phase, rows[0], counts, route.received)

    def _agree(
        self,
        call: Call,
        device: torch.device | None,
        counts: list[int] | None = None,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> list[int]:
        """With a capacity, a GPU agrees once. A later mistake raises only where it is made."""
        if call.name not in self.agreed:
            heard = self.comm.agree(call.settings | call.passing, call.problem, counts, meanwhile)
            if self.capacity is not None and device is not None and not _is_host(device):
                self.agreed[call.name], self.comm.reads_back = call.settings, False
            return heard
        if call.problem is not None:
            raise call.problem
        if call.settings != self.agreed[call.name]:
            raise ValueError(f"with a capacity, {call.name} keeps to {self.agreed[call.name]}")
        meanwhile()
        return counts or []

    def _send_back(self, sums: Tensor, route: Route, dtype: torch.dtype) -> Pending[Tensor]:
        whole = dataclasses.replace(route, tokens=self.capacity or route.tokens)
        pending = send_back(self.comm, "sending results back", sums, whole)
        return pending._then(lambda total: total[: route.tokens].to(dtype))

    def _padded(self, part: Tensor, value: int) -> Tensor:
        if self.capacity is None or len(part) == self.capacity:
            return part
        rows = part.new_empty(self.capacity, part.shape[1])
        data = rows.view(torch.uint8).fill_(value & 255)
        data[: len(part)] = as_bytes(part)
        return rows


def _is_host(device: torch.device) -> bool:
    return device.type == "cpu"
