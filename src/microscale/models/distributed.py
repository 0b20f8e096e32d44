"""A model's experts, spread over the ranks of a process group."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..parallel.calls import Call
from ..parallel.courier import Courier
from ..parallel.wire import all_ranks_know
from .modules import PackedExperts


class DistributedExperts(PackedExperts):
    """Holds this rank's experts. Every rank's forward pass must come through here together."""

    def __init__(self, local: PackedExperts, courier: Courier, top_k: int, name: str) -> None:
        biases = local.gate_up_proj_bias, local.down_proj_bias
        super().__init__(
            local.gate_up_proj, local.down_proj, *biases, local.gate, local.activation_format
        )
        self._courier, self._top_k, self._name = courier, top_k, name

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.sums(hidden_states, top_k_index, top_k_weights).to(hidden_states.dtype)

    def sums(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """In float32."""
        sums = self._call(x, ids, weights, is_idle=False)
        assert sums is not None
        return sums

    def serve(self) -> bool:
        """Takes part with no tokens. Returns False if no rank had any either."""
        down = self.down_proj
        x = torch.empty(0, down.shape[1], dtype=down.dtype, device=down.device)
        ids = x.new_empty(0, self._top_k, dtype=torch.int64)
        return self._call(x, ids, ids.float(), is_idle=True) is not None

    def _call(self, x: Tensor, ids: Tensor, weights: Tensor, is_idle: bool) -> Tensor | None:
        call = Call("a layer of experts", is_idle)
        call.settings["layer"] = self._name[-100:]
        run = functools.partial(self.run, out_dtype=torch.float32)
        return self._courier.run_experts(call, x, ids, weights, run)


@torch.inference_mode()
def serve_other_ranks(model: nn.Module) -> None:
    """Runs this rank's experts for the others' forward passes, until every rank is here."""
    layers = [module for module in model.modules() if isinstance(module, DistributedExperts)]
    while layers and all(layer.serve() for layer in layers):
        pass


@contextlib.contextmanager
def serving_after_a_mistake(model: nn.Module) -> Iterator[None]:
    """One rank's bad argument does not strand the others."""
    try:
        yield
    except Exception as error:
        if not all_ranks_know(error):
            serve_other_ranks(model)
        raise
