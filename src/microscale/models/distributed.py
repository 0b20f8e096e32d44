"""A model's experts, spread over the ranks of a process group."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..parallel.calls import Call
from ..parallel.communicator import all_ranks_know
from ..parallel.dispatcher import TokenDispatcher
from .modules import PackedExperts


class _PassLock:
    """Gives one thread all the layers of a forward pass, so that ranks meet at the same layer.

    A pass may end early without a word, as on an error in attention. So the lock also passes on
    when its thread has ended, or has not reached another layer within the timeout.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout, self._changed = timeout, threading.Condition()
        self._owner: threading.Thread | None = None
        self._deadline: float | None = None  # None while the owner is inside a layer

    def enter_layer(self) -> None:
        thread = threading.current_thread()
        with self._changed:
            while self._owner not in (None, thread) and not self._is_abandoned():
                self._changed.wait(0.1)
            self._owner, self._deadline = thread, None

    def leave_layer(self, ends_pass: bool) -> None:
        with self._changed:
            self._deadline = time.monotonic() + self._timeout
            if ends_pass:
                self._owner = None
                self._changed.notify_all()

    def _is_abandoned(self) -> bool:
        is_late = self._deadline is not None and time.monotonic() > self._deadline
        return is_late or self._owner is None or not self._owner.is_alive()


class _Spread:
    """What the layers of one model share."""

    def __init__(self, dispatcher: TokenDispatcher, top_k: int, last_layer: str) -> None:
        self.dispatcher, self.top_k, self.last_layer = dispatcher, top_k, last_layer
        self.number = dispatcher.comm.next_number()  # tells the models of one group apart
        # Half of the time that the other ranks wait, so that they are still there afterwards.
        self.lock = _PassLock(dispatcher.comm.timeout / 2)


class DistributedExperts(PackedExperts):
    """Holds this rank's experts. Every rank's forward pass must come through here together."""

    def __init__(self, local: PackedExperts, spread: _Spread, name: str) -> None:
        biases = local.gate_up_proj_bias, local.down_proj_bias
        super().__init__(
            local.gate_up_proj, local.down_proj, *biases, local.gate, local.activation_format
        )
        self._spread, self._name = spread, name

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
        ids = x.new_empty(0, self._spread.top_k, dtype=torch.int64)
        return self._call(x, ids, ids.float(), is_idle=True) is not None

    def _call(self, x: Tensor, ids: Tensor, weights: Tensor, is_idle: bool) -> Tensor | None:
        call, spread, sums = Call("a layer of experts", is_idle), self._spread, None
        call.settings |= {"model": f"model {spread.number}", "layer": self._name[-100:]}
        run = functools.partial(self.run, out_dtype=torch.float32)
        spread.lock.enter_layer()
        try:
            sums = spread.dispatcher.run_experts(call, x, ids, weights, run)
        finally:
            spread.lock.leave_layer(ends_pass=sums is None or self._name == spread.last_layer)
        return sums


def distribute(model: nn.Module, dispatcher: TokenDispatcher, top_k: int) -> None:
    """Joins a model that holds this rank's experts to those of the other ranks."""
    layers = {name: m for name, m in model.named_modules() if isinstance(m, PackedExperts)}
    spread = _Spread(dispatcher, top_k, last_layer=list(layers)[-1])
    for name, local in layers.items():
        model.set_submodule(name, DistributedExperts(local, spread, name).eval())


@torch.inference_mode()
def serve_other_ranks(model: nn.Module) -> None:
    """Runs this rank's experts for the others' forward passes, until every rank is here."""
    layers = [module for module in model.modules() if isinstance(module, DistributedExperts)]
    while layers and all(layer.serve() for layer in layers):
        pass


@contextlib.contextmanager
def serve_peers_on_error(model: nn.Module) -> Iterator[None]:
    """One rank's bad argument does not strand the others."""
    try:
        yield
    except Exception as error:
        if not all_ranks_know(error):
            serve_other_ranks(model)
        raise
