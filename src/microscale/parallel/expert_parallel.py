"""ExpertParallel: the public dispatch, combine and MoE calls."""

from typing import Any

import torch
from torch import Tensor

from ..arguments import FLOAT_DTYPES, check_dtype
from ..formats import get_activation_format
from ..numerics.gates import get_gate
from ..ops.checks import output_dtype
from ..ops.experts import moe
from ..tensor import QuantizedTensor
from .communicator import Communicator, Pending
from .dispatcher import Routed, TokenDispatcher, encode
from .handshake import Call


class ExpertParallel:
    """Exchanges tokens by all-to-all between ranks that each hold a shard of the experts.

    Every rank must make the same calls in the same order. An error on one rank raises on all of
    them before any token is delivered.

    Args:
        num_experts: The total, split into contiguous ranges; the first ranks take any remainder.
        format: The format that tokens are quantized to for sending; None sends them as they are.
        group: A process group; None is the default one.
        timeout: Seconds to wait for the other ranks.
        capacity: The most tokens that a rank may send at once. It makes every shape static, so
            that the host never synchronizes with a GPU.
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
        comm, wire_format = Communicator(group, timeout), get_activation_format(format)
        self._dispatcher = TokenDispatcher(comm, num_experts, wire_format, capacity)

    @property
    def local_experts(self) -> range:
        """The ids of this rank's experts."""
        return self._dispatcher.partition.local_experts

    @property
    def invalid(self) -> Tensor:
        """Whether any rank gave the last `moe` an out-of-range id. Set only with a capacity."""
        return torch.as_tensor(self._dispatcher.invalid)

    def dispatch(self, x: Tensor | QuantizedTensor, expert_ids: Tensor) -> Routed:
        """Sends x [T, H] to the experts in `expert_ids` [T, k]. An id of -1 is skipped."""
        return self._dispatch(Call("dispatch", is_blocking=True), x, expert_ids).wait()

    def combine(self, outputs: Tensor, routed: Routed, expert_weights: Tensor) -> Tensor:
        """Returns [T, N]: each token's rows of `outputs`, summed with `expert_weights` [T, k]."""
        return self.start_combine(outputs, routed, expert_weights).wait()

    def start_dispatch(self, x: Tensor | QuantizedTensor, expert_ids: Tensor) -> Pending[Routed]:
        """Starts `dispatch` and returns after the handshake. `.wait()` gives the result."""
        return self._dispatch(Call("dispatch"), x, expert_ids)

    def _dispatch(self, call: Call, x: Any, expert_ids: Tensor) -> Pending[Routed]:
        with call.deferring_errors():
            parts, rebuild = encode(x, self._dispatcher.format, call)
        if call.error:
            return self._dispatcher.dispatch(call, [], expert_ids)  # raises on every rank
        return self._dispatcher.dispatch(call, parts, expert_ids, rebuild)

    def start_combine(
        self, outputs: Tensor, routed: Routed, expert_weights: Tensor
    ) -> Pending[Tensor]:
        """Runs `combine` until its last all-to-all has started. `.wait()` gives the result."""
        call = Call("combine", is_blocking=True)  # the routing weights are needed at once
        return self._dispatcher.combine(call, outputs, routed, expert_weights)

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
        """Computes `microscale.moe` [T, H], where `gate_up` and `down` hold this rank's experts.

        Each rank sums its own experts' outputs for a token, and sends the sum back in float32.
        """

        def run(tokens: Any, ids: Tensor, weights: Tensor) -> Tensor:
            return moe(tokens, gate_up, down, ids, weights, out_dtype=torch.float32, **options)

        call = Call("moe", is_blocking=True)
        with call.deferring_errors():
            for name, stack in (("gate_up", gate_up), ("down", down)):
                if not isinstance(stack, QuantizedTensor) or len(stack) != len(self.local_experts):
                    raise ValueError(
                        f"{name} must be a QuantizedTensor of this rank's "
                        f"{len(self.local_experts)} experts"
                    )
            check_dtype("out_dtype", out_dtype or torch.float32, FLOAT_DTYPES)
            if options.get("out") is not None:
                raise TypeError("ExpertParallel.moe takes no out; copy its result")
            format = get_activation_format(options.get("activation_format"))
            constants = options.get("gate_alpha"), options.get("gate_limit")
            gate = get_gate(options.get("gate", "silu"), *constants)
            call.settings["gate"] = str(gate) if gate.has_limit else gate.name
            call.settings["activation_format"] = format and format.name
        sums = self._dispatcher.run_experts(call, x, expert_ids, expert_weights, run, dry_run=True)
        assert sums is not None
        return sums.to(output_dtype(x, sums.shape, None, out_dtype))
