"""One call's arguments on one rank: checked, and cut into the parts that travel."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..arguments import FLOAT_DTYPES, check_device, check_rank, check_shape, check_tensor
from ..formats import Format
from ..ops.codec import quantize
from ..tensor import (
    QuantizedTensor,
    format_of,
    from_storage,
    storage,
    unprepared,
)

_NO_GRADIENT = "{} requires a gradient, but none crosses ranks; use torch.no_grad()"


class Call:
    """One call's settings, and its first mistake, which waits until the other ranks can hear it."""

    def __init__(self, name: str, is_idle: bool = False) -> None:
        self.name, self.is_idle = name, is_idle
        self.settings: dict[str, Any] = {"call": name}
        self.passing: dict[str, Any] = {}  # to agree on too, but changing from call to call
        self.problem: Exception | None = None

    @contextlib.contextmanager
    def noting_mistakes(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever it is, the others must not be left waiting
            self.problem = self.problem or error


def check_floats(name: str, value: Any) -> None:
    check_tensor(name, value, FLOAT_DTYPES)
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(_NO_GRADIENT.format(name))


def check_weights(weights: Any, shape: Sequence[int], device: torch.device) -> None:
    check_floats("expert_weights", weights)
    check_shape("expert_weights", weights.shape, shape, "as expert_ids")
    check_device("expert_weights", weights.device, "the tokens", device)


def encode(
    x: Any, travels_in: Format | None, call: Call
) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Any]]:
    """A token's parts, and what makes tokens of such parts again."""
    if isinstance(x, QuantizedTensor):
        if travels_in is not None and travels_in != format_of(x):
            raise ValueError(f"x is in {x.format}, but tokens are to travel in {travels_in.name}")
        if storage(x).lost_gradient and torch.is_grad_enabled():
            raise ValueError(_NO_GRADIENT.format("x"))
    else:
        check_floats("x", x)
    check_rank("x", x.shape, ["tokens", "hidden"])
    hidden = x.shape[1]
    q = _quantize_rows(x, travels_in) if isinstance(x, Tensor) and travels_in else x
    call.settings |= {
        "format": q.format if isinstance(q, QuantizedTensor) else None,
        "hidden size": hidden,
    }
    if isinstance(q, Tensor):
        return [q.detach()], lambda parts: parts[0]
    q = unprepared(q) if format_of(q).block_rows == 1 else q[:]
    format, whole = (
        format_of(q),
        [] if q.global_scale is None else [q.global_scale.expand(len(q), 1)],
    )

    def rebuild(parts: Sequence[Tensor]) -> QuantizedTensor:
        codes, scales, *rest = parts
        shape = (*codes.shape[:-1], hidden)
        return from_storage(format, shape, codes, scales, rest[0] if rest else None)

    return [q.codes, q.scales, *whole], rebuild


def _quantize_rows(x: Tensor, format: Format) -> QuantizedTensor:
    """As `activation_format=` does: in NVFP4, each token has a global scale of its own."""
    if not format.has_global_scale:
        return quantize(x, format.name)
    q = quantize(x[:, None], format.name)
    assert q.global_scale is not None
    return from_storage(format, x.shape, q.codes[:, 0], q.scales[:, 0], q.global_scale[:, 0])
