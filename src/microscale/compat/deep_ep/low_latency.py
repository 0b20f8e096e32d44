"""The low-latency calls, which give a row for each token and expert."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...arguments import check_shape
from ...parallel.calls import Call, check_floats, check_weights
from ...parallel.communicator import Pending
from ...parallel.dispatcher import Routed, TokenDispatcher
from .base import BufferBase
from .events import EventOverlap, ending
from .payloads import ascend_parts, deepep_parts


class _LowLatencyHandle(NamedTuple):
    dispatcher: TokenDispatcher
    routed: Pending[Routed]


class LowLatencyCalls(BufferBase):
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
        with call.noting_mistakes():
            if len(x) > most:
                raise ValueError(f"x has {len(x)} tokens, over the capacity of {most}")
            call.settings |= {"hidden size": x.shape[1], "most tokens": most}
            if self._is_ascend:
                parts = ascend_parts(x, use_fp8, use_ue8m0, use_mxfp4, quant_mode)
            elif use_mxfp4 or quant_mode:
                raise ValueError(
                    "MX formats are the Ascend port's; make the Buffer with layout='ascend'"
                )
            else:
                parts = deepep_parts(x, use_fp8, round_scale, use_ue8m0)
            kind = [(part.dtype, part.shape[1]) for part in parts]
            dispatcher = self._dispatcher(num_experts, None if self._is_ascend else most, *kind)
        if call.problem and any(dispatcher.agreed for dispatcher in self._couriers.values()):
            raise call.problem  # the other ranks no longer listen before they send
        if call.problem:
            with self._comm.exclusive(call):
                self._comm.agree(call.settings, call.problem)  # which raises on every rank

        # The results are handed out before the tokens come, so these are filled in place.
        local = len(dispatcher.partition.own)
        raw: list[Tensor] = []
        with call.noting_mistakes():
            ordered, rows = topk_idx.sort(1).values, self.group_size * most
            if self._is_ascend and ((ordered.diff() == 0) & (ordered[:, 1:] >= 0)).any():
                raise ValueError("topk_idx names an expert twice for one token")
            shape = (rows * min(topk_idx.shape[1], local),) if self._is_ascend else (local, rows)
            sizes = [(math.prod(shape) + 1, part.shape[1] * part.itemsize) for part in parts]
            raw = [self._comm.buffers.bytes(size, x.device) for size in sizes]
        arriving = dispatcher.dispatch(call, parts, topk_idx, outs=raw)
        results = [
            room[:-1].view(part.dtype).view(*shape, part.shape[1])
            for room, part in zip(raw, parts, strict=True)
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
        return (
            received,
            counts,
            _LowLatencyHandle(dispatcher, pending),
            *ending(pending, async_finish, return_recv_hook),
        )

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: _LowLatencyHandle,
        *,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
    ) -> tuple[Tensor, EventOverlap, Callable[[], None] | None]:
        routed, call, outputs, weights = handle.routed.wait(), Call("combine"), x, topk_weights
        with call.noting_mistakes():
            check_weights(topk_weights, topk_idx.shape, topk_idx.device)
            weights = topk_weights.masked_fill(topk_idx < 0, 0)
            outputs = x[: int(routed.counts.sum())] if self._is_ascend else x
            if out is not None:  # as in DeepEP, it may have rows to spare
                check_floats("out", out)
                check_shape(
                    "out", out[: len(weights)].shape, (len(weights), x.shape[-1]), "at least"
                )
        arriving = handle.dispatcher.combine(call, outputs, routed, weights)
        result = x.new_empty(len(topk_idx), x.shape[-1]) if out is None else out
        pending = arriving._then(lambda total: result[: len(total)].copy_(total))
        return result, *ending(pending, async_finish, return_recv_hook)
