"""Lets TRL's fused loss take a packed output head.

That loss reads the head's weight a slice of rows at a time, which a packed weight serves. But it
also saves the weight for its backward pass, and autograd saves only tensors.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from .tensor_reads import TensorReads


class _Context:
    """An autograd context that also saves packed weights, by reference, since they are frozen."""

    def __init__(self, ctx: Any) -> None:
        vars(self)["_ctx"] = ctx

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._ctx, name, value)

    def save_for_backward(self, *values: Any) -> None:
        self.packed = {i: v for i, v in enumerate(values) if isinstance(v, TensorReads)}
        self._ctx.save_for_backward(
            *(None if i in self.packed else v for i, v in enumerate(values))
        )

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.packed.get(i, v) for i, v in enumerate(self._ctx.saved_tensors))


def wrap_trl() -> None:
    """Wraps the loss if a program has imported it. It acts as before on a float head."""
    if loss := getattr(sys.modules.get("trl.kernels"), "ChunkedLogProbFunction", None):
        _wrap(loss)


@functools.cache
def _wrap(loss: Any) -> None:
    loss.forward, loss.backward = _saving_packed(loss.forward), _saving_packed(loss.backward)


def _saving_packed(step: Callable[..., Any]) -> Any:
    @functools.wraps(step)
    def wrapped(ctx: Any, *arguments: Any) -> Any:
        has_packed = hasattr(ctx, "packed") or any(isinstance(a, TensorReads) for a in arguments)
        return step(_Context(ctx) if has_packed else ctx, *arguments)

    return staticmethod(wrapped)
