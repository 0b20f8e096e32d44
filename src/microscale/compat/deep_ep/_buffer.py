"""DeepEP's `Buffer`: its signatures, and the forms of what each call returns."""

from typing import Any

import torch
from torch import Tensor

from ...parallel.dispatcher import Routed
from ...parallel.handshake import Call
from .._tensors import blocked_scales
from . import _by_expert, _by_rank, _payloads
from ._endpoint import Endpoint, Handle, Hook, make_handle, state_of
from .utils import EventHandle, EventOverlap

# SGLang passes these to DeepEP's branches whose combine runs beside the GEMM that feeds it.
_OVERLAP_OPTIONS = {
    *("src_signals", "src_signal_expect_value"),
    *("packed_recv_count", "comp_signal", "block_m", "threshold", "num_sms"),
}


class Config:
    """Tuning for DeepEP's kernels. It is accepted and has no effect."""

    def __init__(self, *arguments: int, **options: int) -> None:
        pass

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0

    get_rdma_buffer_size_hint = get_nvl_buffer_size_hint


class Buffer:
    """DeepEP's Buffer. Memory is allocated on demand, so size and tuning arguments are ignored.

    Args:
        layout: "ascend" gives the Ascend port's Buffer, `microscale.compat.deep_ep_ascend.Buffer`.
        timeout: Seconds to wait for the other ranks.
    """

    num_sms = 20
    _LAYOUT = "deepep"

    def __new__(cls, *arguments: Any, layout: str | None = None, **options: Any) -> "Buffer":
        if layout == "ascend" and cls._LAYOUT != "ascend":
            from ..deep_ep_ascend import Buffer as Ascend  # it imports this module

            # A caller's subclass keeps its own methods, in front of the port's.
            return object.__new__(
                Ascend if cls is Buffer else type(cls.__name__, (cls, Ascend), {})
            )
        return super().__new__(cls)

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        *tuning: Any,
        layout: str | None = None,
        timeout: float = 60.0,
        **more_tuning: Any,
    ) -> None:
        if layout not in (None, "deepep", "ascend"):
            raise ValueError(f"layout is {layout!r}, but must be 'deepep' or 'ascend'")
        if layout not in (None, self._LAYOUT):
            raise ValueError(f"layout is {layout!r}, but this class has {self._LAYOUT!r}")
        self._endpoint = Endpoint(group, timeout)
        self._combine_buffer: Tensor | None = None
        self.group, self.rank = group, self._endpoint.comm.rank
        self.group_size = self._endpoint.comm.world_size
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        mpi = more_tuning.get("comm") if group is None else None
        if mpi is not None and (mpi.Get_rank(), mpi.Get_size()) != (self.rank, self.group_size):
            raise ValueError("comm has other ranks than the default process group; pass a group")

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = new_num_sms

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask this to learn whether FP8 tokens are accepted, and they always are."""
        return True

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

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
        """Does nothing, because no call depends on what an earlier one left in a buffer."""

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: torch.Size | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:
        """Returns an empty tensor, for callers that zero the buffer. There is none to lend."""
        if size is not None:
            raise NotImplementedError("there is no registered buffer to take a slice of")
        return torch.empty(0, dtype=dtype)

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        if mask:
            raise NotImplementedError("a rank cannot be masked; make a process group without it")

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Reports that no rank is masked. A rank that fails is an error on all the others."""
        mask_status.zero_()

    def low_latency_clean_mask_buffer(self) -> None:
        pass

    def destroy(self) -> None:
        self._endpoint.dispatchers.clear()
        self._combine_buffer = None

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:
        """Counts tokens per rank and per expert. `dispatch` reports any id that is out of range."""
        self._endpoint.begin("get_dispatch_layout", topk_idx, previous_event)
        partition = self._endpoint.dispatcher(num_experts).partition
        per_rank, per_expert, is_token_in_rank = _by_rank.count_tokens(partition, topk_idx)
        return per_rank, None, per_expert, is_token_in_rank, EventOverlap()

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
    ) -> tuple[Any, Tensor | None, Tensor | None, list[int] | None, Any, EventOverlap]:
        """Sends x [T, H] to its experts' ranks. It blocks, since it returns counts on the host."""
        call = self._endpoint.begin("dispatch", x, previous_event)
        if handle is not None:
            received = _by_rank.dispatch_again(self._endpoint.comm, call, x, handle)
            return received, None, None, None, None, EventOverlap()
        routing = is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights
        sizes = expert_alignment, num_worst_tokens
        return *_by_rank.dispatch(self._endpoint, call, x, *routing, *sizes), EventOverlap()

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
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Returns each token's rows to its source rank and sums them, without routing weights."""
        call, comm = self._endpoint.begin("combine", x, previous_event), self._endpoint.comm
        result, weights, pending = _by_rank.combine(comm, call, x, handle, topk_weights, bias)
        return result, weights, self._endpoint.end(pending, async_finish)[0]

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: Tensor | None = None,
        use_ue8m0_for_sf: bool = False,
        use_mxfp4: bool = False,
        quant_mode: str | None = None,
    ) -> tuple[Any, Tensor, Handle, EventOverlap, Hook]:
        """Sends x [T, H] to its experts, which receive [local experts, ranks * capacity, H]."""
        capacity, parts = num_max_dispatch_tokens_per_rank, [x]
        call = self._endpoint.begin("low_latency_dispatch", x)
        with call.deferring_errors():
            _by_expert.check_tokens(x, capacity, call)
            if use_mxfp4 or quant_mode:
                raise ValueError(
                    "MX formats are the Ascend port's; make the Buffer with layout='ascend'"
                )
            if use_nvfp4:
                parts = _nvfp4_parts(call, x, x_global_scale, use_fp8, use_ue8m0_for_sf)
            elif use_fp8:
                parts = _payloads.fp8_blocks(_payloads.floats(x), round_scale, use_ue8m0)
        stats = cumulative_local_expert_recv_stats
        results, origins, delivery = _by_expert.start_dispatch(
            self._endpoint, call, parts, topk_idx, capacity, num_experts, stats, is_padded=True
        )
        counts, token_indices = origins.new_empty(len(origins)), torch.empty_like(origins)
        ranges = origins.new_empty(len(origins), self.group_size, dtype=torch.int64)
        received = tuple(results) if len(results) > 1 else results[0]
        if use_nvfp4:  # the experts are the last axis of both views, as FlashInfer's GEMM wants
            tiles = _payloads.empty_tiles(results[1])
            scales = tiles.view(torch.float8_e4m3fn).permute(3, 4, 1, 5, 2, 0)
            received = results[0].permute(1, 2, 0), scales

        def finish(routed: Routed) -> Routed:
            counts.copy_(routed.counts)
            _describe_sources(origins, counts, capacity, token_indices, ranges)
            if use_nvfp4:
                tiles.copy_(blocked_scales(results[1]))
            return routed

        pending = delivery.routed._then(finish)
        state = _by_expert.Delivery(delivery.dispatcher, pending)
        handle = make_handle(state, token_indices, ranges, capacity, x.shape[1], num_experts)
        event, hook = self._endpoint.end(pending, async_finish, return_recv_hook)
        return received, counts, handle, event, hook

    def get_next_low_latency_combine_buffer(self, handle: tuple[Any, ...]) -> Tensor:
        """Returns the bfloat16 tensor that the next combine reads for x, if it is `zero_copy`."""
        if (
            state_of(handle, _by_expert.Delivery, "low_latency_dispatch").dispatcher.capacity
            is None
        ):
            raise NotImplementedError("the Ascend port has no combine buffer; pass x to combine")
        shape, device = (*handle[0].shape, handle[3]), handle[0].device
        if self._combine_buffer is None or self._combine_buffer.shape != shape:
            memory = self._endpoint.comm.buffers.bytes((*shape[:2], 2 * shape[2]), device)
            self._combine_buffer = memory.view(torch.bfloat16)
        return self._combine_buffer

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: tuple[Any, ...],
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        *,
        overlap: bool = False,
        **overlap_options: Any,
    ) -> tuple[Tensor, EventOverlap, Hook]:
        """Returns [T, H]: each token's rows of x, summed with `topk_weights`."""
        call = self._endpoint.begin("combine", x)
        with call.deferring_errors():
            if unknown := sorted(overlap_options.keys() - _OVERLAP_OPTIONS):
                raise TypeError(f"low_latency_combine has no argument {unknown[0]!r}")
            if overlap:  # x would be read before the GEMM on the other stream had written it
                raise NotImplementedError("overlap=True is not supported; combine after the GEMM")
        if zero_copy and self._combine_buffer is not None:
            x = self._combine_buffer
        result, pending = _by_expert.start_combine(
            self._endpoint, call, x, topk_idx, topk_weights, handle, out
        )
        self._combine_buffer = None
        return result, *self._endpoint.end(pending, async_finish, return_recv_hook)


def _nvfp4_parts(
    call: Call, x: Tensor, global_scale: Tensor | None, use_fp8: bool, use_ue8m0_for_sf: bool
) -> list[Tensor]:
    if use_fp8:
        raise ValueError("use_nvfp4 needs use_fp8=False")
    if use_ue8m0_for_sf:
        raise NotImplementedError("use_ue8m0_for_sf is not supported; NVFP4's scales are E4M3")
    parts = _payloads.nvfp4(_payloads.floats(x), global_scale)
    if global_scale is not None and global_scale.is_cpu:
        # Each rank decodes the others' tokens with its own global scale.
        call.varying["x_global_scale"] = global_scale.flatten()[0].item()
    return parts


def _describe_sources(
    origins: Tensor, counts: Tensor, capacity: int, token_indices: Tensor, ranges: Tensor
) -> None:
    """Fills the handle: each row's token index, and (first row << 32) + rows for each source rank.

    An expert's origins ascend, since its rows are ordered by source rank and then by token.
    """
    rows = origins.shape[1]
    positions = torch.arange(rows + 1, dtype=torch.int32, device=origins.device)
    ordered = origins.masked_fill(positions[:rows] >= counts[:, None], rows)
    bounds = torch.searchsorted(
        ordered, positions[::capacity].expand(len(origins), -1).contiguous()
    )
    torch.remainder(ordered, capacity, out=token_indices)
    torch.add(bounds[:, :-1] << 32, bounds.diff(), out=ranges)
