"""DeepEP's `Buffer`, and that of its Ascend port, over torch.distributed's all-to-all.

`dispatch` delivers a token once to each rank that needs it, and `low_latency_dispatch` delivers it
once for each of its experts.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..arguments import check_shape
from ..numerics.expert_ids import find_order
from ..ops.codec import quantize
from ..parallel.communicator import Call, Communicator, Pending
from ..parallel.dispatcher import Routed, TokenDispatcher, check_floats, check_weights
from ..parallel.messages import Message
from ..parallel.partition import Route, send, send_back

__all__ = ["Buffer", "Config", "EventOverlap"]

_MX_MODES = {"mx_fp4_e2m1": "mxfp4", "mx_fp8_e4m3": "mxfp8_e4m3", "mx_fp8_e5m2": "mxfp8_e5m2"}
_CODE_DTYPES = {
    "mxfp4": torch.float4_e2m1fn_x2,
    "mxfp8_e4m3": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
}


class Config:
    """Tuning for DeepEP's kernels. It is accepted and has no effect."""

    def __init__(self, *arguments: int, **options: int) -> None:
        pass

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0

    get_rdma_buffer_size_hint = get_nvl_buffer_size_hint


class EventOverlap:
    """DeepEP's event. Waiting on it finishes the dispatch or combine that returned it."""

    def __init__(self, event: Any = None, extra_tensors: Any = None) -> None:
        self.event = event

    def current_stream_wait(self) -> None:
        if isinstance(self.event, Pending):
            self.event.wait()

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *error: object) -> None:
        self.current_stream_wait()


class Buffer:
    """DeepEP's Buffer. Memory is allocated on demand, so size and tuning arguments are ignored.

    Args:
        layout: The output layout of the low-latency calls. "deepep" pads each expert's rows, and
            "ascend" leaves no gaps and accepts the Ascend port's MX format flags.
        timeout: Seconds to wait for the other ranks.
    """

    num_sms = 20

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        *tuning: Any,
        layout: str = "deepep",
        timeout: float = 60.0,
        **more_tuning: Any,
    ) -> None:
        if layout not in ("deepep", "ascend"):
            raise ValueError(f"layout is {layout!r}, but must be 'deepep' or 'ascend'")
        self._comm, self._timeout = Communicator(group, timeout), timeout
        self._is_ascend = layout == "ascend"
        self.group, self.rank, self.group_size = group, self._comm.rank, self._comm.world_size
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self._dispatchers: dict[tuple[Any, ...], TokenDispatcher] = {}

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap()

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config()

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """Returns the size in bytes of one rank's bfloat16 message."""
        return 2 * num_max_dispatch_tokens_per_rank * hidden * num_ranks

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Does nothing, because no state is kept between calls."""

    def destroy(self) -> None:
        self._dispatchers.clear()

    def _dispatcher(self, experts: int, capacity: int | None = None, *kind: Any) -> TokenDispatcher:
        key = (experts, capacity, *kind)
        if key not in self._dispatchers:
            comm = Communicator(self.group, self._timeout)
            self._dispatchers[key] = TokenDispatcher(comm, experts, None, capacity)
        return self._dispatchers[key]

    def get_dispatch_layout(
        self, topk_idx: Tensor, num_experts: int, *events: Any, **more_events: Any
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:
        """Counts tokens per rank and per expert. `dispatch` reports any id that is out of range."""
        ids = topk_idx.masked_fill((topk_idx < 0) | (topk_idx >= num_experts), -1)
        is_token_in_rank = self._dispatcher(num_experts).partition.ranks_needing(ids).contiguous()
        per_rank = is_token_in_rank.sum(0).int()
        per_expert = (ids.flatten() + 1).bincount(minlength=num_experts + 1)[1:].int()
        return per_rank, None, per_expert, is_token_in_rank, EventOverlap()

    def dispatch(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        handle: Route | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Tensor | None, Tensor | None, list[int] | None, Any, EventOverlap]:
        """Sends x [T, H] to its experts' ranks. It blocks, since it returns counts on the host."""
        if previous_event is not None:
            previous_event.current_stream_wait()
        call, parts, sent = Call("dispatch"), list(x) if isinstance(x, tuple) else [x], None
        with call.deferring_errors():
            if num_worst_tokens:
                raise ValueError("num_worst_tokens is not supported; use the low-latency calls")
            if handle is not None:
                order, sent, extras = handle.order, handle.sent, []
            elif is_token_in_rank is None or num_tokens_per_expert is None:
                raise ValueError("dispatch needs a handle, or the results of get_dispatch_layout")
            else:
                dispatcher = self._dispatcher(len(num_tokens_per_expert))
                call.settings["number of experts"] = len(num_tokens_per_expert)
                shape = (len(is_token_in_rank), self.group_size)
                check_shape("is_token_in_rank", is_token_in_rank.shape, shape, "for this group")
                if topk_idx is not None:
                    order, sent = find_order(dispatcher.partition.ranks_needing(topk_idx))
                else:
                    order, sent = find_order(is_token_in_rank)
                extras = [part for part in (topk_idx, topk_weights) if part is not None]
            tokens = handle.tokens if handle else len(is_token_in_rank)  # type: ignore[arg-type]
            if any(part.ndim != 2 or len(part) != tokens for part in parts + extras):
                raise ValueError(f"x, topk_idx and topk_weights must each have {tokens} rows")
            message = Message(parts + extras, self._comm.buffers)
            call.settings["parts of a token"] = message.describe()
        with self._comm.exclusive(call):
            recv_counts = self._comm.handshake(call, sent)
            assert sent is not None
            route = Route(tokens, order, sent, recv_counts, self._comm.next_number())
            rows = send(self._comm, "sending the tokens of dispatch", message, route).wait()
            if handle is None:
                assert num_tokens_per_expert is not None
                # Each rank learns how many tokens every other rank has for each of its experts.
                sizes, local = (
                    [*map(len, dispatcher.partition.expert_ranges)],
                    len(dispatcher.partition.local_experts),
                )
                column, each = num_tokens_per_expert.long()[:, None], [local] * self.group_size
                by_rank = self._comm.all_to_all("sending counts", column, sizes, each).wait()
                counts = by_rank.view(self.group_size, local).sum(0).tolist()
        arrived = [message.part(rows, index) for index in range(len(parts + extras))]
        received = tuple(arrived[: len(parts)]) if isinstance(x, tuple) else arrived[0]
        if handle is not None:
            return received, None, None, None, None, EventOverlap()

        ids = None if topk_idx is None else dispatcher.partition.localize(arrived[len(parts)])
        weights = None if topk_weights is None else arrived[-1]
        if weights is not None and ids is not None:
            weights = weights.masked_fill(ids < 0, 0)
        aligned = [-(-count // expert_alignment) * expert_alignment for count in counts]
        return received, ids, weights, aligned, route, EventOverlap()

    def combine(
        self,
        x: Tensor,
        handle: Route,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Returns each token's rows to its source rank and sums them, without routing weights."""
        if previous_event is not None:
            previous_event.current_stream_wait()
        call, parts = Call("combine"), [x] if topk_weights is None else [x, topk_weights]
        with call.deferring_errors():
            rows = sum(handle.received)
            if any(part.ndim != 2 or len(part) != rows for part in parts):
                raise ValueError(f"x and topk_weights must have the {rows} rows that came")
            call.settings["parts of a token"] = Message(parts, self._comm.buffers).describe()
            call.settings["dispatch to combine"] = handle.number
        with self._comm.exclusive(call):
            self._comm.handshake(call)
            arriving = [send_back(self._comm, part, handle) for part in parts]
        results = [part.new_empty(handle.tokens, part.shape[1]) for part in parts]
        biases = [b for b in (bias if isinstance(bias, tuple) else (bias,)) if b is not None]

        def finish() -> None:
            totals = [pending.wait() for pending in arriving]
            totals[0] = sum(biases, totals[0])
            for result, total in zip(results, totals, strict=True):
                result.copy_(total)

        event, _ = _event_and_hook(Pending(finish), async_finish, False)
        return results[0], None if topk_weights is None else results[1], event

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        *,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        use_mxfp4: bool = False,
        quant_mode: str | None = None,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Any, Tensor, Any, EventOverlap, Callable[[], None] | None]:
        most, call, parts = num_max_dispatch_tokens_per_rank, Call("low_latency_dispatch"), []
        with call.deferring_errors():
            if len(x) > most:
                raise ValueError(f"x has {len(x)} tokens, over the capacity of {most}")
            call.settings |= {"hidden size": x.shape[1], "most tokens": most}
            if self._is_ascend:
                parts = _ascend_parts(x, use_fp8, use_ue8m0, use_mxfp4, quant_mode)
            elif use_mxfp4 or quant_mode:
                raise ValueError(
                    "MX formats are the Ascend port's; make the Buffer with layout='ascend'"
                )
            else:
                parts = _deepep_parts(x, use_fp8, round_scale, use_ue8m0)
            kind = [(part.dtype, part.shape[1]) for part in parts]
            dispatcher = self._dispatcher(num_experts, None if self._is_ascend else most, *kind)
        if call.error and any(dispatcher.agreed for dispatcher in self._dispatchers.values()):
            raise call.error  # after the first handshake, the other ranks skip it
        if call.error:
            with self._comm.exclusive(call):
                self._comm.handshake(call)  # raises on every rank

        # The outputs are returned before the tokens arrive, so they are filled in place.
        local = len(dispatcher.partition.local_experts)
        raw: list[Tensor] = []
        with call.deferring_errors():
            ordered, rows = topk_idx.sort(1).values, self.group_size * most
            if self._is_ascend and ((ordered.diff() == 0) & (ordered[:, 1:] >= 0)).any():
                raise ValueError("topk_idx names an expert twice for one token")
            shape = (rows * min(topk_idx.shape[1], local),) if self._is_ascend else (local, rows)
            sizes = [(math.prod(shape) + 1, part.shape[1] * part.itemsize) for part in parts]
            raw = [self._comm.buffers.bytes(size, x.device) for size in sizes]
        arriving = dispatcher.dispatch(call, parts, topk_idx, outs=raw)
        results = [
            buffer[:-1].view(part.dtype).view(*shape, part.shape[1])
            for buffer, part in zip(raw, parts, strict=True)
        ]
        counts = topk_idx.new_empty(local, dtype=torch.int64 if self._is_ascend else torch.int32)

        def finish(routed: Routed) -> Routed:
            if not x.is_cuda and routed.invalid:
                raise ValueError(f"some rank's topk_idx is outside -1 to {num_experts - 1}")
            counts.copy_(routed.counts)
            if cumulative_local_expert_recv_stats is not None:
                cumulative_local_expert_recv_stats.add_(counts)
            return routed

        pending = arriving._then(finish)
        data, *scales = results
        received = (data, scales[0].flatten() if self._is_ascend else scales[0]) if scales else data
        event, hook = _event_and_hook(pending, async_finish, return_recv_hook)
        return received, counts, (dispatcher, pending), event, hook

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: tuple[TokenDispatcher, Pending[Routed]],
        *,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
    ) -> tuple[Tensor, EventOverlap, Callable[[], None] | None]:
        dispatcher, dispatched = handle
        routed, call, outputs, weights = dispatched.wait(), Call("combine"), x, topk_weights
        with call.deferring_errors():
            check_weights(topk_weights, topk_idx.shape, topk_idx.device)
            weights = topk_weights.masked_fill(topk_idx < 0, 0)
            outputs = x[: int(routed.counts.sum())] if self._is_ascend else x
            if out is not None:  # as in DeepEP, `out` may have extra rows
                check_floats("out", out)
                shape = (len(weights), x.shape[-1])
                check_shape("out", out[: len(weights)].shape, shape, "at least")
        arriving = dispatcher.combine(call, outputs, routed, weights)
        result = x.new_empty(len(topk_idx), x.shape[-1]) if out is None else out
        pending = arriving._then(lambda total: result[: len(total)].copy_(total))
        return result, *_event_and_hook(pending, async_finish, return_recv_hook)


def _event_and_hook(
    pending: Pending[Any], async_finish: bool, has_hook: bool
) -> tuple[EventOverlap, Callable[[], None] | None]:
    event = EventOverlap(pending)
    if not async_finish and not has_hook:
        pending.wait()
    return event, event.current_stream_wait if has_hook else None


def _deepep_parts(x: Tensor, use_fp8: bool, round_scale: bool, use_ue8m0: bool) -> list[Tensor]:
    if not use_fp8:
        return [x]
    q = quantize(x, "fp8_g128", "rceil" if round_scale else "amax")
    scales = q.scales
    if use_ue8m0:
        if not round_scale or x.shape[1] % 512:
            raise ValueError("use_ue8m0 needs round_scale, and a hidden size in multiples of 512")
        scales = (scales.view(torch.int32) >> 23).to(torch.uint8).view(torch.int32)
    return [q.codes[:, : x.shape[1]].view(torch.float8_e4m3fn), scales]


def _ascend_parts(
    x: Tensor, use_fp8: bool, use_ue8m0: bool, use_mxfp4: bool, quant_mode: str | None
) -> list[Tensor]:
    if quant_mode not in (None, *_MX_MODES):
        raise ValueError(f"quant_mode is {quant_mode!r}, but must be one of {', '.join(_MX_MODES)}")
    by_flags = "mxfp4" if use_mxfp4 else "mxfp8_e4m3" if use_fp8 and use_ue8m0 else None
    if format := _MX_MODES[quant_mode] if quant_mode else by_flags:
        q = quantize(x, format, "floor")
        return [q.codes.view(_CODE_DTYPES[format]), q.scales.view(torch.float8_e8m0fnu)]
    if not use_fp8:
        return [x]
    scales = x.float().abs().amax(1, keepdim=True) / 127  # int8, with one scale per token
    return [(x / scales).nan_to_num_().round_().clamp_(-127, 127).to(torch.int8), scales]
