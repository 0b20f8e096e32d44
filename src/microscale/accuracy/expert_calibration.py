"""Quantizes the experts of one module, each on the tokens that are routed to it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..checkpoints import stack
from ..formats import Format
from ..memory import trim_heap
from ..models.layers import expert_biases, output_norm, own_gate
from ..ops.codec import dequantize
from ..ops.matmul import linear
from ..tensor import QuantizedTensor
from .projections import choices_of, gemm_dtype, rounded
from .statistics import Fit, Moments, gradient_rows, robust_weights, token_weights, without_outliers

# Quantizes a stack of weights, given their Hessians and perhaps their output Hessians.
Solver = Callable[[Tensor, Tensor, Tensor | None], QuantizedTensor]
_Hessians = tuple[Tensor, Tensor | None]
_GROUP_BYTES = 64 << 20  # experts are quantized in groups whose Hessians take about this much


def ends_in_down(module: nn.Module, stacks: int) -> bool:
    """Whether the module's output is a sum of down projections, so that those can be fitted."""
    return stacks > 1 and output_norm(module) is None


class ExpertCalibration:
    """One experts module on the calibration text.

    `routed` is its input: x [T, H], expert ids [T, k] and routing weights [T, k]. The last of
    several `weights` is down, and the others read x. Given the loss's `gradient` at the module's
    output, errors are weighted by their effect on the loss.
    """

    def __init__(
        self,
        module: nn.Module,
        routed: Sequence[Tensor],
        weights: Sequence[Tensor],
        gradient: Tensor | None,
        activation_format: str | None,
    ) -> None:
        x, ids, top_k_weights = routed
        self._dtype, self._activation_format = gemm_dtype(x.device), activation_format
        self._x = rounded(x, activation_format).to(self._dtype)
        self._weights, self._gate, self._biases = weights, own_gate(module), expert_biases(module)
        self._choices = choices_of(ids, top_k_weights, len(weights[0]))
        self._token_weights = token_weights(gradient, x)
        # Behind a norm, the gradient at down's output is another one.
        self._gradient = gradient if output_norm(module) is None else None
        self._inner: list[Tensor] = []  # Each expert's input to down, times its routing weights.

    def quantize(
        self, solvers: Sequence[Solver | QuantizedTensor], target: tuple[Tensor, Format] | None
    ) -> list[QuantizedTensor]:
        """Returns the quantized stacks. A finished stack may stand in the place of its solver.

        Given a `target` output and down's format, down is fitted to it before it is quantized.
        """
        if len(self._weights) == 1:
            return [_quantize_stack(solvers[0], self._weights[0], self._lone_hessians)]
        *firsts, down = self._weights
        packed = [self._quantize_first(solvers[i], i) for i in range(len(firsts))]
        for e, (tokens, routing_weights) in enumerate(self._choices):
            rows = self._x[tokens]
            h = self._gate(self._biased(torch.cat([linear(rows, q[e]) for q in packed], 1), e))
            # Activations are kept in bfloat16 to save memory, since each token has top_k of them.
            self._inner.append((rounded(h, self._activation_format) * routing_weights).bfloat16())

        error, factors = None, self._token_weights
        if target is not None and not isinstance(solvers[-1], QuantizedTensor):
            error, down = target[0] - self.output(down), down.clone()
            factors = factors * robust_weights(error)

        def down_hessians(e: int) -> _Hessians:
            tokens, inner = self._choices[e][0], self._inner[e]
            h = inner * factors[tokens]
            moments = Moments(h).add(h)
            if target is not None and error is not None:
                own = error[tokens].mul_(factors[tokens])
                change = Fit(down[e], target[1]).add(h, own).change(moments)
                # Subtract what this expert corrected, so that no other expert corrects it again.
                error.index_add_(0, tokens, self._times(inner, change).float(), alpha=-1)
                down[e] += change
            return moments.hessian(), self._output_hessian(e, inner)

        return [*packed, _quantize_stack(solvers[-1], down, down_hessians)]

    def output(self, down: Tensor | QuantizedTensor) -> Tensor:
        """After `quantize`, and if `ends_in_down`: the module's output [T, H] with this down."""
        total = self._x.new_zeros(len(self._x), down.shape[1], dtype=torch.float32)
        for e, (tokens, routing_weights) in enumerate(self._choices):
            matrix = down[e] if isinstance(down, Tensor) else dequantize(down[e])
            part, bias = self._times(self._inner[e], matrix).float(), self._biases[1]
            total.index_add_(0, tokens, part if bias is None else part + routing_weights * bias[e])
        return total

    def _times(self, rows: Tensor, matrix: Tensor) -> Tensor:
        return rows.to(self._dtype) @ matrix.to(self._dtype).T

    def _biased(self, rows: Tensor, e: int) -> Tensor:
        return rows if self._biases[0] is None else rows + self._biases[0][e]

    def _input_hessian(self, e: int) -> Tensor:
        tokens, routing_weights = self._choices[e]
        # An expert's error is multiplied by the routing weight, so its inputs are weighted too.
        # The square root keeps a few tokens with large routing weights from dominating.
        factors = routing_weights.abs().sqrt() * self._token_weights[tokens]
        return Moments(self._x).add(self._x[tokens].mul_(factors.to(self._dtype))).hessian()

    def _output_hessian(self, e: int, inputs: Tensor) -> Tensor | None:
        """Returns that of the last stack, whose `inputs` include the routing weights."""
        if self._gradient is None:
            return None
        rows = gradient_rows(self._gradient[self._choices[e][0]], inputs)
        return Moments(rows).add(rows).output_hessian()

    def _lone_hessians(self, e: int) -> _Hessians:
        tokens, routing_weights = self._choices[e]
        return self._input_hessian(e), self._output_hessian(e, self._x[tokens] * routing_weights)

    def _quantize_first(self, solver: Solver | QuantizedTensor, index: int) -> QuantizedTensor:
        *firsts, down = self._weights
        if self._gradient is None or isinstance(solver, QuantizedTensor):
            return _quantize_stack(solver, firsts[index], lambda e: (self._input_hessian(e), None))
        rows = gradient_rows(self._gradient, None)
        pooled = Moments(rows).add(rows).output_hessian()
        width = firsts[index].shape[1]
        del rows

        def hessians(e: int) -> _Hessians:
            """Takes the gate's slopes and the gradient behind the gate as independent.

            The product of their moments needs far fewer tokens than the moments of their product.
            """
            tokens, routing_weights = self._choices[e]
            z = self._times(self._x[tokens], torch.cat([stack[e] for stack in firsts]))
            slopes = _slopes(self._gate, self._biased(z, e))[:, index * width :][:, :width]
            factors = routing_weights * self._token_weights[tokens]
            slopes = without_outliers(slopes * factors.to(slopes.dtype))
            behind = down[e].T @ pooled @ down[e]
            # The identity keeps this positive definite, even with a column of zeros in down.
            behind.diagonal().add_(1e-3 * behind.diagonal().mean() + 1e-30)
            copies = width // len(behind)  # Gate rows and up rows lead to the same columns.
            moments = Moments(slopes).add(slopes).output_hessian()
            return self._input_hessian(e), moments * behind.repeat(copies, copies)

        return _quantize_stack(solver, firsts[index], hessians)


@torch.inference_mode(False)
@torch.enable_grad()
def _slopes(gate: Callable[[Tensor], Tensor], z: Tensor) -> Tensor:
    """Differentiates the gate, each of whose inputs reaches only one of its outputs."""
    z = z.clone().requires_grad_()
    return torch.autograd.grad(gate(z.clone()).sum(), z)[0]


def _quantize_stack(
    solver: Solver | QuantizedTensor, weights: Tensor, hessians_of: Callable[[int], _Hessians]
) -> QuantizedTensor:
    if isinstance(solver, QuantizedTensor):
        return solver
    count, size = len(weights), max(_GROUP_BYTES // (4 * max(weights.shape[1:]) ** 2), 1)
    groups = []
    for first in range(0, count, size):
        inputs, outputs = zip(*map(hessians_of, range(count)[first : first + size]), strict=True)
        stacked = None if outputs[0] is None else torch.stack(outputs)
        groups.append(solver(weights[first : first + size], torch.stack(inputs), stacked))
        del inputs, outputs, stacked
        trim_heap()  # Each expert has another number of rows, which fragments the heap.
    packed = stack(count, lambda e: groups[e // size][e % size])
    assert isinstance(packed, QuantizedTensor)
    return packed
