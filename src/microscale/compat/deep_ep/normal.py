"""The normal calls, which give a row for each token and rank."""

from typing import Any

from torch import Tensor

from ...arguments import check_shape
from ...backends.reference.routing import find_order
from ...parallel.calls import Call
from ...parallel.communicator import Pending
from ...parallel.dispatcher import TokenDispatcher
from ...parallel.messages import Message
from ...parallel.routing import Route, send, send_back
from .base import BufferBase, Config
from .events import EventOverlap, ending


class NormalCalls(BufferBase):
    def get_dispatch_layout(
        self, topk_idx: Tensor, num_experts: int, *events: Any, **more_events: Any
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:
        """An id out of range is left for `dispatch` to report, on every rank."""
        ids = topk_idx.masked_fill((topk_idx < 0) | (topk_idx >= num_experts), -1)
        is_token_in_rank = self._dispatcher(num_experts).partition.ranks_needing(ids).contiguous()
        per_expert = (ids.flatten() + 1).bincount(minlength=num_experts + 1)[1:]
        return (
            is_token_in_rank.sum(0).int(),
            None,
            per_expert.int(),
            is_token_in_rank,
            EventOverlap(),
        )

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
        """It is complete on return, as its counts must be."""
        if previous_event is not None:
            previous_event.current_stream_wait()
        call, parts, sent = Call("dispatch"), list(x) if isinstance(x, tuple) else [x], None
        with call.noting_mistakes():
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
                order, sent = find_order(
                    is_token_in_rank
                    if topk_idx is None
                    else dispatcher.partition.ranks_needing(topk_idx)
                )
                extras = [part for part in (topk_idx, topk_weights) if part is not None]
            tokens = handle.tokens if handle else len(is_token_in_rank)  # type: ignore[arg-type]
            if any(part.ndim != 2 or len(part) != tokens for part in parts + extras):
                raise ValueError(f"x, topk_idx and topk_weights must each have {tokens} rows")
            message = Message(parts + extras, self._comm.buffers)
            call.settings["parts of a token"] = message.describe()
        with self._comm.exclusive(call):
            heard = self._comm.agree(call.settings, call.problem, sent)
            assert sent is not None
            route = Route(tokens, order, sent, heard, self._comm.next_number())
            rows = send(self._comm, "sending the tokens of dispatch", message, route).wait()
            if handle is None:
                assert num_tokens_per_expert is not None
                counts = self._counts_for(dispatcher, num_tokens_per_expert)
        came = [message.part(rows, index) for index in range(len(parts + extras))]
        received = tuple(came[: len(parts)]) if isinstance(x, tuple) else came[0]
        if handle is not None:
            return received, None, None, None, None, EventOverlap()

        ids = None if topk_idx is None else dispatcher.partition.localize(came[len(parts)])
        weights = None if topk_weights is None else came[-1]
        if weights is not None and ids is not None:
            weights = weights.masked_fill(ids < 0, 0)
        aligned = [-(-count // expert_alignment) * expert_alignment for count in counts]
        return received, ids, weights, aligned, route, EventOverlap()

    def _counts_for(self, dispatcher: TokenDispatcher, per_expert: Tensor) -> list[int]:
        """How many tokens each local expert gets from all the ranks."""
        sent, local = dispatcher.partition.sizes, len(dispatcher.partition.own)
        pending = self._comm.all_to_all(
            "sending counts", per_expert.long()[:, None], sent, [local] * self.group_size
        )
        counts: list[int] = pending.wait().view(self.group_size, local).sum(0).tolist()
        return counts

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
        """Adds each token's rows, without weighing them."""
        if previous_event is not None:
            previous_event.current_stream_wait()
        call, parts = Call("combine"), [x] if topk_weights is None else [x, topk_weights]
        with call.noting_mistakes():
            if any(part.ndim != 2 or len(part) != sum(handle.received) for part in parts):
                raise ValueError(
                    f"x and topk_weights must have the {sum(handle.received)} rows that came"
                )
            call.settings["parts of a token"] = Message(parts, self._comm.buffers).describe()
            call.settings["dispatch to combine"] = handle.number
        with self._comm.exclusive(call):
            self._comm.agree(call.settings, call.problem)
            arriving = [
                send_back(self._comm, "sending results back", part, handle) for part in parts
            ]
        results = [part.new_empty(handle.tokens, part.shape[1]) for part in parts]
        biases = [b for b in (bias if isinstance(bias, tuple) else (bias,)) if b is not None]

        def finish() -> None:
            totals = [pending.wait() for pending in arriving]
            totals[0] = sum(biases, totals[0])
            for result, total in zip(results, totals, strict=True):
                result.copy_(total)

        event, _ = ending(Pending(finish), async_finish, False)
        return results[0], None if topk_weights is None else results[1], event
