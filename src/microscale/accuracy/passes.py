"""Takes several batches through a model side by side, so that each layer is loaded only once.

Each batch has its own run of the model's `forward`, which is suspended at every layer. A thread is
the only way to suspend a function that is not a generator. The threads never run at the same time,
and do only the work between layers: the caller runs the layers themselves.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from .layerwise import Call, CannotRun, Layerwise, StopForward, tensors_in

# A batch this large gives each expert enough rows for an efficient GEMM, yet small activations.
BATCH_TOKENS = 4096
_CANARY_TOKENS = 7
_CANCEL = object()


def batches_of(ids: Tensor) -> list[Tensor]:
    return list(ids.split(max(BATCH_TOKENS // ids.shape[1], 1)))


class Passes:
    """The forward passes of some batches of ids [windows, length], all waiting at one layer.

    A canary of a few tokens goes through each layer last. So a model that hands state on in its
    modules, where the batches would overwrite each other's, meets a wrong shape and is refused.
    The canary also goes on through the head, to check `Layerwise.logits`.
    """

    def __init__(self, runner: Layerwise, batches: Sequence[Tensor]) -> None:
        self._source = runner.source.name
        self._passes = [_Pass(runner, ids, check=False) for ids in batches]
        self._passes.append(_Pass(runner, batches[0][:1, :_CANARY_TOKENS], check=True))

    @property
    def layer(self) -> int | None:
        """The layer that is to run next, or None at the end. A model may loop over its layers."""
        found = {p.state.index if isinstance(p.state, Call) else None for p in self._passes}
        if len(found) > 1:
            raise CannotRun(self._source, "the order of its layers depends on the tokens")
        return found.pop()

    @property
    def states(self) -> list[Any]:
        """Each batch's waiting Call, or at the end its final hidden states."""
        return [each.state for each in self._passes[:-1]]

    def advance(self, run: Callable[[int, Call], Any] = lambda _, call: call.run()) -> list[Tensor]:
        """Gives each pass run(batch number, call) as the layer's result. Returns hidden states."""
        hidden = []
        for number, each in enumerate(self._passes):
            result = each.state.run() if each is self._passes[-1] else run(number, each.state)
            hidden.append(tensors_in(result)[0])
            each.resume(result)
        return hidden[:-1]

    def close(self) -> None:
        for each in self._passes:
            each.close()


class _Pass:
    """One forward without gradients. `state` is the Call that it waits at, or else its result."""

    def __init__(self, runner: Layerwise, ids: Tensor, check: bool) -> None:
        self._results: SimpleQueue[Any] = SimpleQueue()
        self._states: SimpleQueue[Any] = SimpleQueue()
        # These settings belong to a thread, so the new one must be given the caller's.
        is_cuda, threads = runner.device.type == "cuda", torch.get_num_threads()
        stream = torch.cuda.current_stream(runner.device) if is_cuda else None
        arguments = (runner, ids, check, torch.is_inference_mode_enabled(), stream)
        thread = threading.Thread(
            target=_run, args=(self._results, self._states, *arguments), daemon=True
        )
        # The thread has no reference to this object, so a pass that is dropped is closed too.
        self.close = weakref.finalize(self, _cancel, thread, self._results)
        thread.start()
        try:
            self._wait()
        finally:
            torch.set_num_threads(threads)  # `_run` also changed the default for new threads.

    def resume(self, result: Any) -> None:
        self.state: Any = None  # This frees the layer's input.
        self._results.put(result)
        self._wait()

    def _wait(self) -> None:
        state = self._states.get()
        if isinstance(state, BaseException):
            raise state
        self.state = state


def _run(
    results: SimpleQueue[Any],
    states: SimpleQueue[Any],
    runner: Layerwise,
    ids: Tensor,
    check: bool,
    is_inference: bool,
    stream: torch.cuda.Stream | None,
) -> None:
    def suspend(call: Call) -> Any:
        states.put(call)
        if (result := results.get()) is _CANCEL:
            raise StopForward
        return result

    try:
        # OpenMP would give every one of these threads a team of its own, one thread for each core.
        torch.get_num_threads()  # PyTorch applies its default at a thread's first use.
        torch.set_num_threads(1)
        on_stream = torch.cuda.stream(stream) if stream else contextlib.nullcontext()
        with torch.inference_mode(is_inference), torch.no_grad(), on_stream:
            states.put(runner.hidden(ids, suspend, check))
    except StopForward:
        pass
    except BaseException as error:
        states.put(error)


def _cancel(thread: threading.Thread, results: SimpleQueue[Any]) -> None:
    results.put(_CANCEL)
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join()
