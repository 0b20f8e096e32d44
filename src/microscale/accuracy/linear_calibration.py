"""Gathers the statistics of linear layers that share an input, on the calibration text."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from ..models.layers import linear_groups
from .backward import trace_uses
from .layerwise import Call, StopForward, tensors_in, watching
from .statistics import Fit, Moments, gradient_rows, robust_weights, token_weights


class LinearStatistics:
    """The Hessians of one linear layer. Each group of a grouped layer's rows has its own."""

    def __init__(self, module: nn.Module, weights: Tensor, fit: Fit | None) -> None:
        self._groups, self._fit = linear_groups(module), fit
        self._inputs = [Moments(weights) for _ in range(self._groups)]
        self._outputs: list[Moments] = []

    def add(self, x: Tensor, gradient: Tensor | None, error: Tensor | None) -> None:
        """Takes one call's input, and perhaps the gradient and the error at its output."""
        x = x.reshape(-1, self._groups, x.shape[-1])
        if gradient is not None:
            gradient = gradient.reshape(len(x), self._groups, -1)
            self._outputs = self._outputs or [Moments(gradient) for _ in self._inputs]
        for group, moments in enumerate(self._inputs):
            rows, own = x[:, group], None if gradient is None else gradient[:, group]
            if own is not None:
                self._outputs[group].add(gradient_rows(own, rows))
            factors = token_weights(own, rows)
            if error is not None:
                factors *= robust_weights(error := error.flatten(0, -2))
            moments.add(rows := rows * factors)
            if self._fit is not None and error is not None:
                self._fit.add(rows, error * factors)

    def fitted(self, weights: Tensor) -> Tensor:
        """Returns the weights to round, as [groups, N / groups, K]."""
        weights = weights if self._fit is None else weights + self._fit.change(self._inputs[0])
        return weights.unflatten(0, (self._groups, -1))

    def hessians(self) -> tuple[Tensor, Tensor | None]:
        outputs = [moments.output_hessian() for moments in self._outputs]
        inputs = torch.stack([moments.hessian() for moments in self._inputs])
        return inputs, torch.stack(outputs) if outputs else None


def gather_inputs(
    calls: Sequence[Call],
    module: nn.Module,
    statistics: LinearStatistics,
    error_of: Callable[[int, Tensor], Tensor] | None,
) -> None:
    """Runs copies of a layer's calls as far as the module, or with `error_of` to their ends.

    error_of(batch, the layer's hidden states) is the error at the module's output.
    """
    inputs: list[Tensor] = []

    def take(x: Tensor) -> None:
        inputs.append(x)
        if error_of is None:
            raise StopForward

    with watching(module, take):
        for batch, call in enumerate(calls):
            error = None
            with contextlib.suppress(StopForward):
                hidden = tensors_in(call.copied().run())[0]
                error = error_of(batch, hidden) if error_of else None
            while inputs:
                statistics.add(inputs.pop(0), None, error)


def gather_gradients(
    calls: Sequence[Call],
    gradients: Iterator[Tensor],
    statistics: dict[nn.Module, LinearStatistics],
    error_of: Callable[[int, Tensor], Tensor] | None,
) -> None:
    """As `gather_inputs`, but given each call's gradient. Each module then has its own Hessian."""
    for batch, (call, gradient) in enumerate(zip(calls, gradients, strict=True)):
        hidden, uses = trace_uses(call, list(statistics), gradient)
        error = error_of(batch, hidden) if error_of else None
        for use in uses:
            statistics[use.module].add(use.inputs[0], use.gradient, error)
