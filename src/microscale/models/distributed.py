"""Expert parallelism for a whole model: each rank holds a shard of every layer's experts."""

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from ..parallel.communicator import is_raised_on_all_ranks
from ..parallel.dispatcher import TokenDispatcher
from ..parallel.handshake import Call
from .mixins import copy_as, overriding
from .modules import GroupedExperts, PackedExperts


class _PassLock:
    """Lets one thread at a time run a forward pass, so that all ranks call the layers in one order.

    A pass can end early without releasing the lock, as on an error in attention. So the lock is
    also released when its thread has ended, or has not reached another layer within the timeout.
    If layers were removed after loading, a waiting thread asks `find_last` which is now the last.
    """

    def __init__(self, timeout: float, find_last: Callable[[], str | None]) -> None:
        self._timeout, self._changed = timeout, threading.Condition()
        self._find_last, self._last = find_last, find_last()
        self._left: str | None = None  # the layer that the owner left last
        self._owner: threading.Thread | None = None
        self._deadline: float | None = None  # None while the owner is inside a layer

    def enter_layer(self) -> None:
        thread = threading.current_thread()
        with self._changed:
            while self._owner not in (None, thread) and not self._is_abandoned():
                self._changed.wait(0.1)
            self._owner, self._deadline = thread, None

    def leave_layer(self, name: str, ends_pass: bool) -> None:
        with self._changed:
            self._left, self._deadline = name, time.monotonic() + self._timeout
            if ends_pass or name == self._last:
                self._owner = None
                self._changed.notify_all()

    def _is_abandoned(self) -> bool:
        self._last = self._find_last()
        if self._deadline is not None and (
            self._left == self._last or time.monotonic() > self._deadline
        ):
            return True
        return self._owner is None or not self._owner.is_alive()


class _SharedState:
    """The state that the expert layers of one model share."""

    def __init__(self, dispatcher: TokenDispatcher, top_k: int, model: nn.Module) -> None:
        self.dispatcher, self.top_k = dispatcher, top_k
        self.number = dispatcher.comm.next_number()  # distinguishes models on one process group
        # The lock times out in half the time that the other ranks wait, so they do not fail first.
        self.lock = _PassLock(
            dispatcher.comm.timeout / 2, functools.partial(_last_layer, weakref.ref(model))
        )


class DistributedExperts(PackedExperts):
    """Holds this rank's experts. All ranks must call each layer together."""

    _shared: _SharedState
    _name: str

    def forward(  # type: ignore[override]  # These experts take no adapter's terms.
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        return self.forward_float32(hidden_states, top_k_index, top_k_weights).to(
            hidden_states.dtype
        )

    def forward_float32(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Returns the layer's output [T, H] in float32."""
        sums = self._call(x, ids, weights, is_idle=False)
        assert sums is not None
        return sums

    def serve(self) -> bool:
        """Joins the all-to-all with no tokens of its own. Returns False if every rank is idle."""
        down = self.down_proj
        x = torch.empty(0, down.shape[1], dtype=down.dtype, device=down.device)
        ids = x.new_empty(0, self._shared.top_k, dtype=torch.int64)
        return self._call(x, ids, ids.float(), is_idle=True) is not None

    def _call(self, x: Tensor, ids: Tensor, weights: Tensor, is_idle: bool) -> Tensor | None:
        call = Call("a layer of experts", is_idle, is_blocking=True)
        shared, sums = self._shared, None
        call.settings |= {"model": f"model {shared.number}", "layer": self._name[-100:]}
        run = functools.partial(self.run, out_dtype=torch.float32)
        shared.lock.enter_layer()
        try:
            sums = shared.dispatcher.run_experts(call, x, ids, weights, run)
        finally:
            shared.lock.leave_layer(self._name, ends_pass=sums is None)
        return sums


def _last_layer(reference: Callable[[], nn.Module | None]) -> str | None:
    """Returns the name that the model's last layer of experts had when it was distributed."""
    model, last = reference(), None
    for name, module in model.named_modules() if model is not None else ():
        if isinstance(module, PackedExperts):
            last = module._name if isinstance(module, DistributedExperts) else name
    return last


def distribute(model: nn.Module, dispatcher: TokenDispatcher, top_k: int) -> None:
    """Replaces the model's local experts with modules that exchange tokens with the other ranks."""
    layers = {name: m for name, m in model.named_modules() if isinstance(m, PackedExperts)}
    shared = _SharedState(dispatcher, top_k, model)
    for name, local in layers.items():
        if isinstance(local, GroupedExperts):
            module = copy_as(local, overriding(local, DistributedExperts, GroupedExperts))
            module.first_id = dispatcher.partition.expert_ranges[dispatcher.comm.rank].start
        else:
            module = copy_as(local, DistributedExperts)
        module._shared, module._name = shared, name
        model.set_submodule(name, module.eval())


@torch.inference_mode()
def serve_other_ranks(model: nn.Module) -> None:
    """Runs this rank's experts for the other ranks' forward passes, until all ranks are idle."""
    layers = [module for module in model.modules() if isinstance(module, DistributedExperts)]
    while layers and all(layer.serve() for layer in layers):
        pass


@contextlib.contextmanager
def serve_peers_on_error(model: nn.Module) -> Iterator[None]:
    """After a local error, serves the other ranks until they finish, and then raises it."""
    try:
        yield
    except Exception as error:
        if not is_raised_on_all_ranks(error):
            serve_other_ranks(model)
        raise
