"""The `Buffer` of DeepEP's Ascend port, in sgl-kernel-npu, over torch.distributed's all-to-all.

Both modes deliver a row for each token and expert, without gaps, and both combines apply the
routing weights. The port's callers need not wait, so every call is complete when it returns.
"""

import os
from typing import Any

import torch
from torch import Tensor

from ..arguments import INDEX_DTYPES, check_rank, check_tensor
from ..parallel.communicator import Pending
from ..parallel.dispatcher import Routed, check_routing_weights
from ..parallel.handshake import Call
from . import deep_ep
from .deep_ep import Config, EventOverlap, _by_expert, _by_rank, _payloads
from .deep_ep._endpoint import Handle, Hook, make_handle, state_of

__all__ = ["Buffer", "Config", "EventOverlap"]

# In `dispatch((x, marker))`, the marker's dtype names the form that x is quantized to.
_MODES_BY_MARKER = {
    torch.int8: "int8",
    torch.float8_e4m3fn: "mx_fp8_e4m3",
    torch.float8_e5m2: "mx_fp8_e5m2",
    torch.float4_e2m1fn_x2: "mx_fp4_e2m1",
}


class Buffer(deep_ep.Buffer):
    """The Ascend port's Buffer. Size, tuning and strategy arguments are ignored.

    Args:
        timeout: Seconds to wait for the other ranks.
    """

    _LAYOUT = "ascend"

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:
        """Counts tokens per rank and, for each round of a long sequence, per expert."""
        layout = super().get_dispatch_layout(topk_idx, num_experts, previous_event)
        per_rank, _, per_expert, is_token_in_rank, event = layout
        if (rounds := _rounds()) > 1:
            partition = self._endpoint.dispatcher(num_experts).partition
            size = _setting("DEEPEP_NORMAL_LONG_SEQ_PER_ROUND_TOKENS", 8192)
            pieces = topk_idx.tensor_split([size * n for n in range(1, rounds)])
            per_expert = torch.cat([_by_rank.count_tokens(partition, ids)[1] for ids in pieces])
        return per_rank, None, per_expert, is_token_in_rank.int(), event

    def dispatch(
        self,
        x: Tensor | tuple[Tensor, ...],
        handle: tuple[Any, ...] | None = None,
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
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        quant_mode: str | None = None,
    ) -> tuple[Any, None, None, list[int], Handle, EventOverlap]:
        """Sends x [T, H] to its experts. As in the port, the rows are never aligned or padded."""
        call = self._endpoint.begin("dispatch", x, previous_event)
        with call.deferring_errors():
            is_cumulative = _counts_are_cumulative()
            if handle is not None:
                dispatcher = state_of(handle, _by_expert.Delivery, "dispatch").dispatcher
                is_token_in_rank, topk_idx, topk_weights = _routing_of(handle)
            elif topk_idx is None or num_tokens_per_expert is None:
                raise ValueError("dispatch needs topk_idx and the results of get_dispatch_layout")
            else:
                dispatcher = self._endpoint.dispatcher(len(num_tokens_per_expert) // _rounds())
            check_tensor("topk_idx", topk_idx, INDEX_DTYPES)
            if topk_weights is not None:
                check_routing_weights(topk_weights, topk_idx.shape, topk_idx.device)
            parts, is_quantized_here = _normal_parts(x, quant_mode)
        self._endpoint.raise_if_failed(call)
        assert topk_idx is not None
        pending = dispatcher.dispatch(call, parts, topk_idx)
        routed = pending.wait()
        results = routed.tokens
        if not len(results[0]):  # the port gives one unused row to a rank that receives none
            results = [_zero_row(part) for part in results]
        received = _received(results) if is_quantized_here else tuple(results)
        counts = routed.offsets if is_cumulative else routed.counts
        # The fields left as None are unwritten in the port, or private to its kernels.
        fields = None, None, None, None, is_token_in_rank, None, topk_idx, topk_weights
        handle = make_handle(_by_expert.Delivery(dispatcher, pending), *fields)
        return received, None, None, counts.tolist(), handle, EventOverlap()

    def combine(
        self,
        x: Tensor,
        handle: tuple[Any, ...],
        topk_weights: Tensor | None = None,
        bias: _by_rank.Bias = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        combine_send_cost_stats: Tensor | None = None,
    ) -> tuple[Tensor, None, EventOverlap]:
        """Sums each token's rows with the weights given to `dispatch`, and not with these."""
        call = self._endpoint.begin("combine", x, previous_event)
        with call.deferring_errors():
            _, ids, given = _routing_of(handle)
            weights = torch.ones_like(ids, dtype=torch.float32) if given is None else given
            biases = _by_rank.checked_biases(bias, len(ids), x)
        self._endpoint.raise_if_failed(call)
        _, pending = _by_expert.start_combine(self._endpoint, call, x, ids, weights, handle, None)
        total = pending.wait()
        return sum(biases, total.float()).to(x.dtype) if biases else total, None, EventOverlap()

    def low_latency_dispatch(  # type: ignore[override]
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        use_mxfp4: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        topk_weights: Tensor | None = None,
        quant_mode: str | None = None,
    ) -> tuple[Any, Tensor, Handle, EventOverlap, Hook]:
        """Sends x [T, H] to its experts. The weights apply in the combine, so none are sent."""
        capacity, parts = num_max_dispatch_tokens_per_rank, [x]
        call = self._endpoint.begin("low_latency_dispatch", x)
        with call.deferring_errors():
            is_cumulative = _counts_are_cumulative()
            _by_expert.check_tokens(x, capacity, call)
            if quant_mode is None:
                eight_bits = "mx_fp8_e4m3" if use_ue8m0 else "int8"
                quant_mode = "mx_fp4_e2m1" if use_mxfp4 else eight_bits if use_fp8 else "bf16"
            parts = _payloads.ascend_parts(x, quant_mode)
        stats = cumulative_local_expert_recv_stats
        results, origins, delivery = _by_expert.start_dispatch(
            self._endpoint, call, parts, topk_idx, capacity, num_experts, stats, is_padded=False
        )
        routed = delivery.routed.wait()
        counts = (routed.offsets if is_cumulative else routed.counts).clone()
        ends = _ends_by_source(routed, origins, capacity, self.group_size)
        handle = make_handle(delivery, None, ends, capacity, x.shape[1], num_experts, counts, None)
        return (
            _received(results),
            counts,
            handle,
            *self._finished(delivery.routed, return_recv_hook),
        )

    def low_latency_combine(  # type: ignore[override]
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: tuple[Any, ...],
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        *,
        use_logfmt: bool = False,
    ) -> tuple[Tensor, EventOverlap, Hook]:
        """Returns [T, H], which is the first T rows of `out` if that is given."""
        result, pending = _by_expert.start_combine(
            self._endpoint, Call("combine"), x, topk_idx, topk_weights, handle, out
        )
        result = result if len(result) == len(topk_idx) else result[: len(topk_idx)]
        return result, *self._finished(pending, return_recv_hook)

    def _finished(self, pending: Pending[Any], has_hook: bool) -> tuple[EventOverlap, Hook]:
        pending.wait()
        return self._endpoint.end(pending, False, has_hook)


def _setting(name: str, default: int) -> int:
    """Returns one of the port's environment variables."""
    text = os.environ.get(name, str(default))
    if not text.isdecimal():
        raise ValueError(f"{name} is {text!r}, but must be a whole number")
    return int(text)


def _rounds() -> int:
    return max(_setting("DEEPEP_NORMAL_LONG_SEQ_ROUND", 1), 1)


def _counts_are_cumulative() -> bool:
    if _setting("MOE_SHARED_EXPERT_RANK_NUM", 0):  # it would move every expert to another rank
        raise NotImplementedError("MOE_SHARED_EXPERT_RANK_NUM is not supported; unset it")
    return _setting("MOE_EXPERT_TOKEN_NUMS_TYPE", 1) == 0


def _routing_of(handle: Any) -> tuple[Tensor | None, Tensor, Tensor | None]:
    """Returns the `is_token_in_rank`, `topk_idx` and `topk_weights` of a normal dispatch."""
    state_of(handle, _by_expert.Delivery, "dispatch")
    if len(handle) != 8:
        raise TypeError("handle is from low_latency_dispatch, but must be from dispatch")
    return handle[4], handle[6], handle[7]


def _normal_parts(x: Any, quant_mode: str | None) -> tuple[list[Tensor], bool]:
    """Returns the tensors to send, and whether they are in one of the port's modes."""
    given = list(x) if isinstance(x, tuple) else [x]
    if not given or not all(isinstance(part, Tensor) for part in given):
        raise TypeError("x must be a torch.Tensor, or a tuple of them")
    if isinstance(x, tuple):
        if quant_mode is not None:
            raise ValueError("with a quant_mode, x must be one tensor")
        if len(x) == 2 and x[0].itemsize > 1:
            quant_mode = _MODES_BY_MARKER.get(x[1].dtype)
        if quant_mode is None:  # data that the caller quantized, and its scales
            if any(part.ndim != 2 or len(part) != len(x[0]) for part in given):
                raise ValueError("each tensor in x must have one row for each token")
            return given, False
    elif quant_mode is None:
        quant_mode = "int8" if os.environ.get("DEEP_NORMAL_MODE_USE_INT8_QUANT") == "1" else "bf16"
    check_rank("x", given[0].shape, ["tokens", "hidden"])
    return _payloads.ascend_parts(given[0], quant_mode), True


def _zero_row(part: Tensor) -> Tensor:
    """Zeroes bytes, because PyTorch cannot fill every narrow dtype."""
    return part.new_zeros(1, part.shape[1] * part.itemsize, dtype=torch.uint8).view(part.dtype)


def _received(results: list[Tensor]) -> Any:
    data, *scales = results
    return (data, scales[0].flatten()) if scales else data


def _ends_by_source(routed: Routed, origins: Tensor, capacity: int, ranks: int) -> Tensor:
    """Returns int32 [local experts * ranks]: where each source rank's rows for an expert end."""
    experts = torch.repeat_interleave(routed.counts)
    groups = experts * ranks + origins[: len(experts)] // capacity
    return groups.bincount(minlength=len(routed.counts) * ranks).cumsum(0).int()
