"""ExpertParallel: checks a call on every rank, and runs its exchange."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_device,
    check_dtype,
    check_rank,
    check_shape,
    check_tensor,
)
from ..formats import get_activation_format
from ..ops.experts import moe
from ..tensor import QuantizedTensor
from . import routes
from .calls import Call, check_floats, check_weights, encode
from .messages import Message, as_bytes
from .places import by_expert, padded_places, weighted_sum
from .routes import Route
from .wire import Pending, Wire

_IDLE = -1  # in place of a count, from a rank that only serves the others


@dataclass(frozen=True)
class Routed:
    """What `dispatch` has brought to this rank's experts: by expert, then source rank, then token.

    Attributes:
        tokens: [rows, H] for `grouped_linear`; with a capacity, [experts, ranks * capacity, H] for
            `masked_linear`.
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
    _number: int = field(repr=False)  # of the dispatch


class ExpertParallel:
    """Every rank of the group makes the same calls in the same order.

    A mistake on one rank raises on all of them before any token moves.

    Args:
        num_experts: In all. Each rank has a run of them, and the first ranks any that are over.
        format: What tokens travel in; None sends them as they are.
        group: A process group; None is the default one.
        timeout: Seconds to wait for the other ranks.
        capacity: The most tokens that a rank may send at once. Giving it fixes every shape, so
            that a GPU need not be waited for.
    """

    def __init__(
        self,
        num_experts: int,
        format: str | None = None,
        group: Any = None,
        timeout: float = 60.0,
        *,
        capacity: int | None = None,
    ) -> None:
        for name, value in (
            ("num_experts", num_experts),
            ("capacity", capacity or int(capacity is None)),
        ):
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} is {value!r}, but must be an integer from 1 up")
        self._wire, self._format = Wire(group, timeout), get_activation_format(format)
        self._experts, self._capacity = num_experts, capacity
        self._invalid: Tensor | bool = False
        each, over = divmod(num_experts, self._wire.ranks)
        self._firsts = [rank * each + min(rank, over) for rank in range(self._wire.ranks + 1)]
        self._owners: dict[torch.device, Tensor] = {}
        self._agreed: dict[str, dict[str, Any]] = {}  # by call, where a GPU is not waited for

    @property
    def local_experts(self) -> range:
        """The ids of this rank's experts."""
        return range(*self._firsts[self._wire.rank : self._wire.rank + 2])

    @property
    def invalid(self) -> Tensor:
        """With a capacity: whether any rank gave an id out of range in the last `moe`."""
        return torch.as_tensor(self._invalid)

    def dispatch(self, x: Tensor | QuantizedTensor, expert_ids: Tensor) -> Routed:
        """Sends x [T, H] to the experts [T, k]; an id of -1 is skipped."""
        return self.start_dispatch(x, expert_ids).wait()

    def combine(self, outputs: Tensor, routed: Routed, expert_weights: Tensor) -> Tensor:
        """Gives each token the sum of its experts' `outputs`, times `expert_weights` [T, k]."""
        return self.start_combine(outputs, routed, expert_weights).wait()

    def start_dispatch(self, x: Tensor | QuantizedTensor, expert_ids: Tensor) -> Pending[Routed]:
        """As `dispatch`, once the ranks have agreed; `.wait()` gives the result."""
        call = Call("dispatch")
        with call.noting_mistakes():
            parts, rebuild = encode(x, self._format, call)
        return self._start_dispatch(call, [] if call.problem else parts, expert_ids)._then(
            lambda routed: dataclasses.replace(routed, tokens=rebuild(routed.tokens))
        )

    def _start_dispatch(
        self, call: Call, parts: Sequence[Tensor], ids: Tensor, outs: Sequence[Tensor] = ()
    ) -> Pending[Routed]:
        """`tokens` comes as a list of the parts. `outs` are bytes for them, with a spare row."""
        message, route, arriving, _ = self._send(call, parts, ids)
        number, experts, count = self._wire.next_number(), len(self.local_experts), len(parts)
        rooms: Sequence[Tensor | None] = outs or [None] * count

        def arrange(rows: Tensor) -> Routed:
            given = message.part(rows, count).long()
            local = self._localize(given)
            invalid = (
                self._any_invalid(given)
                if self._capacity
                else given.new_zeros((), dtype=torch.bool)
            )
            if self._capacity is None:
                chosen, places, ends = by_expert(local, experts)
                tokens = [message.part(rows, i, chosen, out) for i, out in enumerate(rooms)]
                counts = ends.diff(prepend=ends.new_zeros(1))
            else:
                places, counts = padded_places(local, experts)
                size = experts * len(rows)
                targets = places.masked_fill(places < 0, size)
                tokens = [
                    message.scatter(rows, i, targets, size, out) for i, out in enumerate(rooms)
                ]
                tokens = [part.view(experts, len(rows), part.shape[1]) for part in tokens]
            return Routed(tokens, counts.cumsum(0), counts, invalid, route, places, number)

        return arriving._then(arrange)

    def start_combine(
        self, outputs: Tensor, routed: Routed, expert_weights: Tensor
    ) -> Pending[Tensor]:
        """As `combine`, once the ranks have agreed; `.wait()` gives the result."""
        call = Call("combine")
        with call.noting_mistakes():
            if not isinstance(routed, Routed):
                raise TypeError(f"routed is a {type(routed).__name__}, but must come from dispatch")
            route, places = routed._route, routed._places
            check_floats("outputs", outputs)
            rows = (
                (len(routed.counts), len(places)) if self._capacity else (int(routed.counts.sum()),)
            )
            check_shape(
                "outputs",
                outputs.shape,
                (*rows, outputs.shape[-1] if outputs.ndim else 1),
                "for the routed tokens",
            )
            check_device("outputs", outputs.device, "the routed tokens", places.device)
            check_weights(expert_weights, (route.tokens, places.shape[1]), places.device)
            call.settings |= {
                "width of the outputs": outputs.shape[-1],
                "dtype": str(outputs.dtype),
            }
            call.passing["dispatch to combine"] = routed._number
        self._agree(call, getattr(outputs, "device", None))

        message = Message([self._padded(expert_weights.float(), 0)], self._wire.buffers)
        weights = message.part(routes.send(self._wire, "sending weights", message, route).wait(), 0)
        flat = outputs.reshape(math.prod(rows), outputs.shape[-1])
        sums = weighted_sum(flat, places, weights, self._wire.reads_back)
        return self._send_back(sums.to(outputs.dtype), route, outputs.dtype)

    def moe(
        self,
        x: Tensor | QuantizedTensor,
        gate_up: QuantizedTensor,
        down: QuantizedTensor,
        expert_ids: Tensor,
        expert_weights: Tensor,
        *,
        out_dtype: torch.dtype | None = None,
        **options: Any,
    ) -> Tensor:
        """`microscale.moe`, with its keywords, given this rank's experts only.

        A rank sums its experts for each token, and sends that back in float32.
        """

        def run(tokens: Any, ids: Tensor, weights: Tensor) -> Tensor:
            return moe(tokens, gate_up, down, ids, weights, out_dtype=torch.float32, **options)

        call = Call("moe")
        with call.noting_mistakes():
            for name, stack in (("gate_up", gate_up), ("down", down)):
                if not isinstance(stack, QuantizedTensor) or len(stack) != len(self.local_experts):
                    raise ValueError(
                        f"{name} must be a QuantizedTensor of this rank's "
                        f"{len(self.local_experts)} experts"
                    )
            check_dtype("out_dtype", out_dtype or torch.float32, FLOAT_DTYPES)
        sums = self._run_experts(call, x, expert_ids, expert_weights, run)
        assert sums is not None
        return sums.to(out_dtype or (x.dtype if isinstance(x, Tensor) else torch.bfloat16))

    def _run_experts(
        self,
        call: Call,
        x: Tensor | QuantizedTensor,
        ids: Tensor,
        weights: Tensor,
        run: Callable[[Any, Tensor, Tensor], Tensor],
    ) -> Tensor | None:
        """Gives float32, or None if every rank is idle."""
        parts: list[Tensor] = []
        with call.noting_mistakes():
            parts, rebuild = encode(x, self._format, call)
            check_tensor("expert_ids", ids, INDEX_DTYPES)
            check_weights(weights, ids.shape, x.device)
            if call.name == "moe":  # on no tokens, which finds mistakes while all can still hear
                run(rebuild([part[:0] for part in parts]), ids[:0], weights[:0])
            parts.append(weights.float())
        message, route, arriving, is_over = self._send(call, parts, ids)
        if is_over:
            return None
        rows = arriving.wait()
        *tokens, shares, given = (message.part(rows, index) for index in range(len(parts) + 1))
        self._invalid = self._any_invalid(given) if self._capacity else False
        sums = run(rebuild(tokens), self._localize(given.long()), shares)
        return self._send_back(sums, route, torch.float32).wait()

    # ---- What the calls share

    def _send(
        self, call: Call, parts: Sequence[Tensor], ids: Tensor
    ) -> tuple[Message, Route, Pending[Tensor], bool]:
        """The ids go along as the last part. Also says whether every rank is idle."""
        wire, counts = self._wire, None
        with call.noting_mistakes():
            check_tensor("expert_ids", ids, INDEX_DTYPES)
            check_rank("expert_ids", ids.shape, ["tokens", "k"])
            check_shape("expert_ids", ids.shape, (len(parts[0]), ids.shape[1]), "for the rows of x")
            check_device("expert_ids", ids.device, "x", parts[0].device)
            if self._capacity is None:
                order, counts = routes.find_order(self._ranks_needing(ids))
            elif len(ids) > self._capacity:
                raise ValueError(f"x has {len(ids)} tokens, over the capacity of {self._capacity}")
            else:  # every place goes to every rank, used or not
                order = torch.arange(self._capacity, device=ids.device).repeat(wire.ranks)
                counts = [self._capacity] * wire.ranks
            narrow = ids.long().clamp(-2, self._experts).int()
            padded = [*(self._padded(part, 0) for part in parts), self._padded(narrow, -1)]
            message = Message(padded, wire.buffers)
            call.settings |= {"number of experts": self._experts, "capacity": self._capacity}
            call.settings |= {"k": ids.shape[1], "parts of a token": message.describe()}
        told = [_IDLE] * wire.ranks if call.is_idle else counts
        rows: list[Tensor] = []  # packed while the agreement is on its way
        heard = self._agree(
            call, getattr(ids, "device", None), told, lambda: rows.append(message.pack(order))
        )
        assert counts is not None
        route = Route(len(ids), order, counts, [max(count, 0) for count in heard])
        if all(count == _IDLE for count in heard):
            return message, route, Pending(lambda: ids), True
        return (
            message,
            route,
            wire.all_to_all(f"sending the tokens of {call.name}", rows[0], counts, route.received),
            False,
        )

    def _agree(
        self,
        call: Call,
        device: torch.device | None,
        counts: list[int] | None = None,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> list[int]:
        """With a capacity, a GPU agrees once. A later mistake raises only where it is made."""
        if call.name not in self._agreed:
            heard = self._wire.agree(call.settings | call.passing, call.problem, counts, meanwhile)
            if self._capacity is not None and device is not None and not _is_host(device):
                self._agreed[call.name], self._wire.reads_back = call.settings, False
            return heard
        if call.problem is not None:
            raise call.problem
        if call.settings != self._agreed[call.name]:
            raise ValueError(f"with a capacity, {call.name} keeps to {self._agreed[call.name]}")
        meanwhile()
        return counts or []

    def _send_back(self, sums: Tensor, route: Route, dtype: torch.dtype) -> Pending[Tensor]:
        whole = dataclasses.replace(route, tokens=self._capacity or route.tokens)
        pending = routes.send_back(self._wire, "sending results back", sums, whole)
        return pending._then(lambda total: total[: route.tokens].to(dtype))

    def _padded(self, part: Tensor, value: int) -> Tensor:
        if self._capacity is None or len(part) == self._capacity:
            return part
        rows = part.new_empty(self._capacity, part.shape[1])
        data = rows.view(torch.uint8).fill_(value & 255)
        data[: len(part)] = as_bytes(part)
        return rows

    def _ranks_needing(self, ids: Tensor) -> Tensor:
        """Bool [tokens, ranks]."""
        for extreme in torch.stack(ids.aminmax()).tolist() if ids.numel() else ():
            if not -1 <= extreme < self._experts:
                raise ValueError(f"expert_ids holds {extreme}, outside -1 to {self._experts - 1}")
        ranks = self._wire.ranks
        if ids.device not in self._owners:  # the last entry is for -1
            counts = torch.tensor([*self._firsts, self._experts + 1]).diff()
            self._owners[ids.device] = (
                torch.arange(ranks + 1).repeat_interleave(counts).to(ids.device)
            )
        marks = ids.new_zeros(len(ids), ranks + 1, dtype=torch.bool)
        return marks.scatter_(1, self._owners[ids.device][ids.long()], True)[:, :ranks]

    def _any_invalid(self, ids: Tensor) -> Tensor:
        return ((ids < -1) | (ids >= self._experts)).any()

    def _localize(self, ids: Tensor) -> Tensor:
        own = self.local_experts
        return (ids - own.start).masked_fill_((ids < own.start) | (ids >= own.stop), -1)


def _is_host(device: torch.device) -> bool:
    return device.type == "cpu"
