"""TokenDispatcher: the dispatch all-to-all to the experts, and the combine all-to-all back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_device,
    check_rank,
    check_shape,
    check_tensor,
)
from ..formats import Format
from ..ops.codec import quantize
from ..tensor import QuantizedTensor, format_of, from_storage, storage, unprepared
from .communicator import Communicator, Payload, Pending
from .handshake import Call
from .messages import Message, as_bytes
from .partition import ExpertPartition, Route, padded_slots, send_back, weighted_sum

_NO_GRADIENT = "{} requires a gradient, but none crosses ranks; use torch.no_grad()"


@dataclass(frozen=True)
class Routed:
    """The tokens that `dispatch` delivered here, sorted by expert, source rank and token.

    Attributes:
        tokens: [rows, H] for `grouped_linear`; with a capacity, [experts, ranks * capacity, H] for
            `masked_linear`, where the rows past an expert's count may hold anything.
        offsets: [local experts], the end of each expert's rows.
        counts: [local experts], each expert's number of rows.
        invalid: A bool on the device. With a capacity, it is true on every rank if any rank gave
            an id out of range, which was skipped. Without a capacity, such an id is an error.
    """

    tokens: Any
    offsets: Tensor
    counts: Tensor
    invalid: Tensor
    _route: Route = field(repr=False)
    _slots: Tensor = field(repr=False)  # [received, k]: each expert id's row in `tokens`, or -1


class TokenDispatcher:
    """Sends tokens to their experts' ranks and results back. All ranks must make each call."""

    def __init__(
        self, comm: Communicator, experts: int, format: Format | None, capacity: int | None = None
    ) -> None:
        sizes = {"num_experts": experts, "capacity": 1 if capacity is None else capacity}
        for name, value in sizes.items():
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} is {value!r}, but must be an integer from 1 up")
        self.comm, self.format, self.capacity = comm, format, capacity
        self.partition = ExpertPartition(experts, comm.rank, comm.world_size)
        self.invalid: Tensor | bool = False  # `Routed.invalid` for the last `run_experts`
        self.agreed: dict[str, dict[str, Any]] = {}  # the settings of calls that skip the handshake

    def dispatch(
        self,
        call: Call,
        parts: Sequence[Tensor],
        ids: Tensor,
        rebuild: Callable[[Sequence[Tensor]], Any] = list,
        outs: Sequence[Tensor] = (),
    ) -> Pending[Routed]:
        """Starts sending `parts`, tensors with a row per token, to the ranks of the experts `ids`.

        `rebuild` turns the received parts into `Routed.tokens`. `outs` are optional byte buffers to
        receive the parts in, each with one extra row that absorbs discarded writes.
        """
        with self.comm.exclusive(call):
            message, route, arriving = self._send(call, parts, ids)
        assert arriving is not None
        own = self.partition.local_experts
        buffers: Sequence[Tensor | None] = outs or [None] * len(parts)

        def contiguous(rows: Tensor) -> Routed:
            indices, slots, counts, ends = message.sort_choices(rows, own)
            tokens = [message.part(rows, i, indices, out) for i, out in enumerate(buffers)]
            invalid = rows.new_zeros((), dtype=torch.bool)
            return Routed(rebuild(tokens), ends, counts, invalid, route, slots)

        def padded(rows: Tensor) -> Routed:
            received_ids = message.part(rows, -1)
            slots, counts = padded_slots(self.partition.localize(received_ids), len(own))
            size = len(own) * len(rows)
            targets = slots.masked_fill(slots < 0, size)
            tokens = [message.scatter(rows, i, targets, size, out) for i, out in enumerate(buffers)]
            tokens = [part.view(len(own), len(rows), part.shape[1]) for part in tokens]
            invalid = self.partition.any_invalid(received_ids)
            return Routed(rebuild(tokens), counts.cumsum(0), counts, invalid, route, slots)

        return arriving._then(padded if self.capacity else contiguous)

    def combine(
        self, call: Call, outputs: Tensor, routed: Routed, weights: Tensor
    ) -> Pending[Tensor]:
        payload = None
        self.comm.follow(outputs, weights)
        with call.deferring_errors():
            self._check_results(outputs, routed, weights)
            route = routed._route
            call.settings["width of the outputs"] = outputs.shape[-1]
            call.settings["dtype"] = str(outputs.dtype)
            call.varying["dispatch to combine"] = route.number
            message = Message([self._padded(weights.float(), 0)], self.comm.buffers)
            payload = Payload("sending weights", message, route.order, route.sent)
        with self.comm.exclusive(call):
            _, arriving = self._exchange(call, payload)
            assert arriving is not None
            weights = message.part(arriving.wait(), 0)
            sums = weighted_sum(outputs.flatten(0, -2), routed._slots, weights, self.comm.can_sync)
            return self._send_back(sums.to(outputs.dtype), route, outputs.dtype)

    def _check_results(self, outputs: Any, routed: Any, weights: Any) -> None:
        if not isinstance(routed, Routed):
            raise TypeError(f"routed is a {type(routed).__name__}, but must come from dispatch")
        check_floats("outputs", outputs)
        slots, width = routed._slots, outputs.shape[-1] if outputs.ndim else 1
        rows = (len(routed.counts), len(slots)) if self.capacity else (int(routed.counts.sum()),)
        check_shape("outputs", outputs.shape, (*rows, width), "for the routed tokens")
        check_device("outputs", outputs.device, "the routed tokens", slots.device)
        check_routing_weights(weights, (routed._route.tokens, slots.shape[1]), slots.device)

    def run_experts(
        self,
        call: Call,
        x: Tensor | QuantizedTensor,
        ids: Tensor,
        weights: Tensor,
        run: Callable[[Any, Tensor, Tensor], Tensor],
        dry_run: bool = False,
    ) -> Tensor | None:
        """Dispatches, calls `run`, and combines into float32 [T, H]; None if all ranks are idle."""
        parts: list[Tensor] = []
        with call.deferring_errors():
            parts, rebuild = encode(x, self.format, call)
            check_tensor("expert_ids", ids, INDEX_DTYPES)
            check_routing_weights(weights, ids.shape, x.device)
            if dry_run:  # on zero tokens, so that every rank sees an error before the all-to-all
                run(rebuild([part[:0] for part in parts]), ids[:0], weights[:0])
            parts.append(weights.float())
        with self.comm.exclusive(call):
            message, route, arriving = self._send(call, parts, ids)
            if arriving is None:
                return None
            rows = arriving.wait()
            *tokens, weights, ids = (message.part(rows, index) for index in range(len(parts) + 1))
            self.invalid = self.partition.any_invalid(ids) if self.capacity else False
            sums = run(rebuild(tokens), self.partition.localize(ids), weights)
            return self._send_back(sums, route, torch.float32).wait()

    def _send(
        self, call: Call, parts: Sequence[Tensor], ids: Tensor
    ) -> tuple[Message, Route, Pending[Tensor] | None]:
        """Starts sending `parts` and `ids` as one message, unless every rank is idle."""
        comm, experts, payload = self.comm, self.partition.experts, None
        comm.follow(*parts, ids)
        with call.deferring_errors():
            check_tensor("expert_ids", ids, INDEX_DTYPES)
            check_rank("expert_ids", ids.shape, ["tokens", "k"])
            tokens, top_k = ids.shape
            check_shape("expert_ids", ids.shape, (parts[0].shape[0], top_k), "for the rows of x")
            check_device("expert_ids", ids.device, "x", parts[0].device)
            if self.capacity is None:
                order, counts = self.partition.find_route(ids)
            elif tokens > self.capacity:
                raise ValueError(f"x has {tokens} tokens, over the capacity of {self.capacity}")
            else:  # with a capacity, every row goes to every rank, used or not
                order = torch.arange(self.capacity, device=ids.device).repeat(comm.world_size)
                counts = [self.capacity] * comm.world_size
                ids = self._padded(ids.long().clamp(-2, experts), -1)
                parts = [self._padded(part, 0) for part in parts]
            message = Message([*parts, ids.int()], comm.buffers)
            call.settings |= {"number of experts": experts, "capacity": self.capacity}
            call.settings |= {"k": top_k, "parts of a token": message.describe()}
            payload = Payload(f"sending the tokens of {call.name}", message, order, counts)
        received, arriving = self._exchange(call, payload)
        return message, Route(tokens, order, counts, received, comm.next_number()), arriving

    def _exchange(
        self, call: Call, payload: Payload | None
    ) -> tuple[list[int], Pending[Tensor] | None]:
        """Runs `Communicator.exchange`.

        On a GPU with a capacity, repeat calls skip its handshake to avoid a host sync, so an error
        in one of those calls is raised only on its own rank.
        """
        if call.name not in self.agreed:
            result = self.comm.exchange(call, payload)
            if self.capacity is not None and payload and not _is_host(payload.order.device):
                self.agreed[call.name], self.comm.can_sync = call.settings, False
            return result
        if call.error is not None:
            raise call.error
        if call.settings != self.agreed[call.name]:
            raise ValueError(f"with a capacity, {call.name} keeps to {self.agreed[call.name]}")
        assert payload is not None
        counts = payload.counts
        return counts, self.comm.all_to_all(payload.phase, payload.pack(), counts, counts)

    def _send_back(self, sums: Tensor, route: Route, dtype: torch.dtype) -> Pending[Tensor]:
        padded = replace(route, tokens=self.capacity or route.tokens)
        pending = send_back(self.comm, sums, padded)
        return pending._then(lambda total: total[: route.tokens].to(dtype))

    def _padded(self, part: Tensor, value: int) -> Tensor:
        if self.capacity is None or len(part) == self.capacity:
            return part
        rows = part.new_empty(self.capacity, part.shape[1])
        data = rows.view(torch.uint8).fill_(value & 255)
        data[: len(part)] = as_bytes(part)
        return rows


def check_floats(name: str, value: Any) -> None:
    check_tensor(name, value, FLOAT_DTYPES)
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(_NO_GRADIENT.format(name))


def check_routing_weights(weights: Any, shape: Sequence[int], device: torch.device) -> None:
    check_floats("expert_weights", weights)
    check_shape("expert_weights", weights.shape, shape, "as expert_ids")
    check_device("expert_weights", weights.device, "the tokens", device)


def encode(
    x: Any, wire_format: Format | None, call: Call
) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Any]]:
    """Splits x [T, H] into the tensors to send, and returns a function that reassembles them."""
    if isinstance(x, QuantizedTensor):
        if wire_format is not None and wire_format != format_of(x):
            raise ValueError(f"x is in {x.format}, but tokens are to travel in {wire_format.name}")
        if storage(x).lost_gradient and torch.is_grad_enabled():
            raise ValueError(_NO_GRADIENT.format("x"))
    else:
        check_floats("x", x)
    check_rank("x", x.shape, ["tokens", "hidden"])
    hidden = x.shape[1]
    q = _quantize_rows(x, wire_format) if isinstance(x, Tensor) and wire_format else x
    call.settings["format"] = q.format if isinstance(q, QuantizedTensor) else None
    call.settings["hidden size"] = hidden
    if isinstance(q, Tensor):
        return [q.detach()], lambda parts: parts[0]
    q = unprepared(q) if format_of(q).block_rows == 1 else q[:]
    format = format_of(q)
    global_scale = [] if q.global_scale is None else [q.global_scale.expand(len(q), 1)]

    def rebuild(parts: Sequence[Tensor]) -> QuantizedTensor:
        codes, scales, *rest = parts
        shape = (*codes.shape[:-1], hidden)
        return from_storage(format, shape, codes, scales, rest[0] if rest else None)

    return [q.codes, q.scales, *global_scale], rebuild


def _quantize_rows(x: Tensor, format: Format) -> QuantizedTensor:
    """Quantizes as `activation_format=` does, so in NVFP4 each token has its own global scale."""
    if not format.has_global_scale:
        return quantize(x, format.name)
    q = quantize(x[:, None], format.name)
    assert q.global_scale is not None
    return from_storage(format, x.shape, q.codes[:, 0], q.scales[:, 0], q.global_scale[:, 0])


def _is_host(device: torch.device) -> bool:
    return device.type == "cpu"
