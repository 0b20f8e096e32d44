"""Quantizes a model layer by layer, using each layer's inputs on a calibration text.

The text passes through the layers as they are quantized, so each layer sees the errors of the
earlier ones. For GPTQ it also passes through the original model, and each layer's last projection
is fitted to the original's output before it is rounded, which cancels part of those errors.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints import Checkpoint, stack
from ..display import listed
from ..formats import Format, get_format
from ..models.fusion import scale_groups
from ..models.layers import EXPERT_WEIGHTS, expert_biases, find_gate, is_experts, owner_of
from ..models.packing import checked_for_packing
from ..models.plan import Plan
from ..numerics.gates import apply_gate
from ..ops.codec import dequantize
from ..ops.matmul import linear
from ..tensor import QuantizedTensor
from .layerwise import Layerwise, replacing_forward
from .rounding import gptq, weighted_search
from .statistics import Fit, Moments

# A function that quantizes a stack of weights given their Hessians, or the finished stack itself.
Quantizer = Callable[[Tensor, Tensor], QuantizedTensor] | QuantizedTensor
_GROUP_BYTES = 64 << 20  # experts are quantized in groups whose Hessians take about this much


class _StopForward(Exception):
    """Ends a forward pass once the wanted input has been captured."""


def _formats_to_calibrate(formats: dict[str, Format]) -> dict[str, Format]:
    """Selects the weights that calibration can improve enough to be worth its time."""
    has_narrow = any(format.element.bits < 8 for format in formats.values())
    return {
        name: format
        for name, format in formats.items()
        if format.block_rows == 1  # calibration cannot choose scales that rows share
        # Beside a narrower format, the error of 8-bit integers is negligible.
        and not (has_narrow and format.element.is_integer and format.element.bits >= 8)
    }


def _warn_uncalibrated(names: list[str], reason: str) -> None:
    if names:
        message = f"rounding to nearest under searched scales, without calibration, for {reason}"
        warnings.warn(f"{message}: {listed(names)}", stacklevel=1)


class Calibration:
    """Quantizes each layer on demand, calibrating on token `ids` [windows, length].

    `searched` is the model quantized by scale search alone; it supplies the uncalibrated weights.
    """

    def __init__(
        self,
        source: Checkpoint,
        searched: Checkpoint,
        plan: Plan,
        is_gptq: bool,
        ids: Tensor,
        device: torch.device | str,
    ) -> None:
        self._searched, self._is_gptq = searched, is_gptq
        self._runner = runner = Layerwise(source, ids.shape[1], device)
        planned = {weight.names[0]: get_format(name) for weight, name in plan}
        self._scale_groups = scale_groups(plan)
        inside = {n: f for n, f in planned.items() if runner.layer_of(n) is not None}
        self.formats = _formats_to_calibrate(inside)
        self._uncalibrated = [name for name in planned if name not in self.formats]
        kinds = sorted({planned[name].name for name in self._uncalibrated})
        _warn_uncalibrated(self._uncalibrated, f"these weights in {', '.join(kinds)}")
        self._ready: dict[str, QuantizedTensor] = {}
        self._next_layer = 0

        with torch.no_grad():
            self._original = runner.embed(ids) if self._is_gptq else None
            self._load_uncalibrated(None)
            self._hidden = runner.embed(ids)

    @torch.no_grad()
    def read(self, name: str) -> QuantizedTensor:
        while name not in self._ready:
            self._calibrate_layer(self._next_layer)
            self._next_layer += 1
        return self._ready.pop(name)

    def _load_uncalibrated(self, layer: int | None) -> None:
        for name in self._uncalibrated:
            if self._runner.layer_of(name) == layer:
                self._runner.set(name, self._searched.tensors[name].read())

    def _calibrate_layer(self, index: int) -> None:
        runner = self._runner
        with runner.layer(index) as run:
            if self._original is not None:
                runner.advance(run, self._original)
            self._load_uncalibrated(index)
            names = [name for name in self.formats if runner.layer_of(name) == index]
            stages, has_advanced = self._stages(run, names), False
            for stage in stages:
                module = owner_of(runner.model, stage[0])[0]
                is_last = stage is stages[-1] and len(stage) == 1
                gain = self._residual_gain(run, module) if is_last else None
                if is_experts(module):
                    has_advanced = self._round_experts(run, stage[0].rpartition(".")[0], gain)
                else:
                    self._round_linear(run, stage, gain)
            if not has_advanced:
                runner.advance(run, self._hidden)
        if not self._hidden.isfinite().all():
            raise ValueError(f"layer {index} gives a NaN or an infinity on the calibration text")

    def _stages(self, run: Callable[[Tensor], Tensor], names: list[str]) -> list[list[str]]:
        """Groups the weights in order of use. Linear layers that share an input form one stage."""
        by_module = {owner_of(self._runner.model, name)[0]: name for name in names}
        inputs: dict[nn.Module, Tensor] = {}
        with contextlib.ExitStack() as hooks:
            for module in by_module:
                take = functools.partial(inputs.setdefault, module)
                hooks.enter_context(_watching(module, take))
            run(self._hidden[:1])
        stages: dict[Any, list[str]] = {}
        for module, x in inputs.items():
            stages.setdefault(module if is_experts(module) else id(x), []).append(by_module[module])
        uncalled = [n for n in names if owner_of(self._runner.model, n)[0] not in inputs]
        _warn_uncalibrated(uncalled, "weights whose modules the model does not call")
        for name in uncalled:
            self._keep(name, self._searched.tensors[name].read())
        return list(stages.values())

    def _residual_gain(self, run: Callable[[Tensor], Tensor], module: nn.Module) -> float | None:
        """If the layer ends by adding g times this module's output to the residual, returns g."""
        outputs = []

        def run_with(factor: float) -> Tensor:
            def scale(_: nn.Module, __: Any, output: Tensor) -> Tensor:
                outputs.append(output.flatten())
                return factor * output

            with module.register_forward_hook(scale):
                return run(self._hidden[:1]).flatten()

        added = run_with(1) - run_with(0)
        if len(outputs) != 2 or outputs[0].shape != added.shape or not added.any():
            return None
        gain = float(added.double() @ outputs[0].double() / outputs[0].double().square().sum())
        return gain if (added - gain * outputs[0]).norm() < 1e-3 * added.norm() else None

    def _round(self, name: str, weights: Tensor, hessians: Tensor) -> QuantizedTensor:
        format, global_scale = self.formats[name], None
        if name in self._scale_groups:
            # This weight shares its global scale with others, which may be rounded already. So the
            # scale comes from `searched`, where it was computed from the original weights.
            global_scale = self._searched.tensors[name].read().global_scale[None]
        if self._is_gptq:
            return gptq(weights, hessians, format, global_scale)
        return weighted_search(weights, hessians.diagonal(dim1=1, dim2=2), format, global_scale)

    def _weights(self, name: str) -> Tensor:
        model = self._runner.model
        return checked_for_packing(model, name, model.get_parameter(name).detach())

    def _keep(self, name: str, q: QuantizedTensor) -> None:
        self._ready[name] = q
        self._runner.set(name, q)

    def _round_linear(
        self, run: Callable[[Tensor], Tensor], names: list[str], gain: float | None
    ) -> None:
        module, runner = owner_of(self._runner.model, names[0])[0], self._runner
        original, inputs = self._original if gain else None, []

        def take(x: Tensor) -> None:
            inputs.append(x.flatten(0, -2))
            if original is None:
                raise _StopForward

        moments = Moments(self._weights(names[0]))
        fit = Fit(self._weights(names[0]), self.formats[names[0]])
        with _watching(module, take):
            for batch in runner.batches(len(self._hidden)):
                with contextlib.suppress(_StopForward):
                    output = run(self._hidden[batch])
                x = inputs.pop()
                moments.add(x)
                if original is not None and gain:
                    fit.add(x, (original[batch] - output).flatten(0, 1) / gain)

        hessians = moments.hessian()[None]
        for name in names:
            weights = self._weights(name)
            if original is not None:
                weights = weights + fit.change(moments)
            self._keep(name, self._round(name, weights[None], hessians)[0])

    def _round_experts(
        self, run: Callable[[Tensor], Tensor], module_name: str, gain: float | None
    ) -> bool:
        """Calibrates the experts. Returns whether that also advanced the hidden states a layer."""
        runner, calls = self._runner, []
        module = runner.model.get_submodule(module_name)
        names = [f"{module_name}.{attribute}" for attribute in EXPERT_WEIGHTS]

        def record(*arguments: Tensor, **options: Tensor) -> Tensor:
            calls.append([*arguments, *options.values()][:3])
            return torch.zeros_like(calls[-1][0])

        with replacing_forward([module], record):
            for batch in runner.batches(len(self._hidden)):
                without_experts = run(self._hidden[batch])
                if gain:
                    self._hidden[batch] = without_experts
        routed = [torch.cat(parts) for parts in zip(*calls, strict=True)]
        calls.clear()
        target = None
        if gain and self._original is not None and names[1] in self.formats:
            target = (self._original - self._hidden).flatten(0, 1) / gain, self.formats[names[1]]

        def quantizer(name: str) -> Quantizer:
            if name in self.formats:
                return functools.partial(self._round, name)
            return self._searched.tensors[name].read()

        weights, quantizers = [*map(self._weights, names)], [*map(quantizer, names)]
        *packed, output = _calibrate_experts(module, routed, weights, quantizers, target)
        for name, q in zip(names, packed, strict=True):
            if name in self.formats:
                self._keep(name, q)
        if gain:
            self._hidden += gain * output.view_as(self._hidden)
        return bool(gain)


@contextlib.contextmanager
def _watching(module: nn.Module, take: Callable[[Tensor], object]) -> Iterator[None]:
    """Calls take(x) with the input of each forward call of `module` inside the `with` block."""

    def hook(_: nn.Module, arguments: tuple[Tensor, ...], options: dict[str, Tensor]) -> None:
        take([*arguments, *options.values()][0])

    with module.register_forward_pre_hook(hook, with_kwargs=True):
        yield


def _calibrate_experts(
    module: nn.Module,
    routed: Sequence[Tensor],
    weights: Sequence[Tensor],
    quantizers: Sequence[Quantizer],
    target: tuple[Tensor, Format] | None,
) -> tuple[QuantizedTensor, QuantizedTensor, Tensor]:
    """Quantizes each expert on its routed tokens. Returns gate_up, down and their output [T, H].

    `routed` is the module's input: x [T, H], expert ids [T, k] and routing weights [T, k]. Given a
    `target` output and down's format, down is fitted to that output before it is quantized.
    """
    (gate_up, down), (x, ids, top_k_weights), gate = weights, routed, find_gate(module)
    assert gate is not None
    gate_up_bias, down_bias = expert_biases(module)
    choices = [(ids == expert).nonzero().unbind(1) for expert in range(len(down))]
    tokens = [token for token, _ in choices]
    # An expert's error is multiplied by the routing weight, so its inputs are weighted to match.
    routing_weights = [top_k_weights[choice][:, None] for choice in choices]

    def gate_up_hessian(e: int) -> Tensor:
        # The square root keeps a few tokens with large routing weights from dominating.
        return Moments(x).add(x[tokens[e]].mul_(routing_weights[e].abs().sqrt())).hessian()

    q_gate_up, inner = _quantize_stack(quantizers[0], gate_up, gate_up_hessian), []
    for e, own in enumerate(tokens):
        h = linear(x[own], q_gate_up[e], None if gate_up_bias is None else gate_up_bias[e])
        # Activations are kept in bfloat16 to save memory, since each token has top_k of them.
        inner.append((apply_gate(h, gate) * routing_weights[e]).bfloat16())

    def output_of(matrix: Callable[[int], Tensor]) -> Tensor:
        total = torch.zeros_like(x)
        for e, own in enumerate(tokens):
            part = inner[e].float() @ matrix(e).T
            part = part if down_bias is None else part + routing_weights[e] * down_bias[e]
            total.index_add_(0, own, part)
        return total

    error = None
    if target is not None:
        error, down = target[0] - output_of(down.__getitem__), down.clone()

    def down_hessian(e: int) -> Tensor:
        """Returns the Hessian of down[e]'s inputs. Given a target, first fits down[e] to it."""
        h = inner[e].float()
        moments = Moments(h).add(h)
        if target is not None and error is not None:
            change = Fit(down[e], target[1]).add(h, error[tokens[e]]).change(moments)
            # Subtract what this expert corrected, so that no other expert corrects it again.
            error.index_add_(0, tokens[e], h @ change.T, alpha=-1)
            down[e] += change
        return moments.hessian()

    q_down = _quantize_stack(quantizers[1], down, down_hessian)
    return q_gate_up, q_down, output_of(lambda e: dequantize(q_down[e]))


def _quantize_stack(
    quantizer: Quantizer, weights: Tensor, hessian: Callable[[int], Tensor]
) -> QuantizedTensor:
    if isinstance(quantizer, QuantizedTensor):
        return quantizer
    count, size = len(weights), max(_GROUP_BYTES // (4 * weights.shape[-1] ** 2), 1)
    groups = []
    for first in range(0, count, size):
        hessians = torch.stack([hessian(e) for e in range(first, min(first + size, count))])
        groups.append(quantizer(weights[first : first + size], hessians))
    packed = stack(count, lambda e: groups[e // size][e % size])
    assert isinstance(packed, QuantizedTensor)
    return packed
