"""Quantizes a model layer by layer, with each layer's inputs on some text in view.

The text passes through the layers as they are quantized, so each sees the errors of those before
it. For GPTQ it also passes through the original, and the last projection of each layer is fitted
to the original's output before it is rounded. That takes back part of those errors.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints import Checkpoint, plan_for
from ..formats import get_format
from ..models.fusion import scale_groups
from ..models.layers import EXPERT_WEIGHTS, is_experts, owner_of
from ..models.packing import to_quantize
from ..models.recipe import Recipe
from ..tensor import QuantizedTensor
from .experts import ExpertInputs, Rounding, calibrate_experts
from .layerwise import Layerwise, replacing_forward
from .rounding import gptq, weighted_search
from .statistics import Fit, Moments


class _Stop(Exception):
    """The rest of the layer is not needed."""


class Calibration:
    """`searched` has the weights that are not calibrated, and `ids` are windows of text."""

    def __init__(
        self,
        source: Checkpoint,
        searched: Checkpoint,
        recipe: Recipe,
        is_gptq: bool,
        ids: Tensor,
        device: torch.device | str,
    ) -> None:
        self._searched, self._is_gptq = searched, is_gptq
        self._walk = walk = Layerwise(source, ids.shape[1], device)
        plan = plan_for(source, recipe)
        planned = {weight.names[0]: get_format(name) for weight, name in plan}
        self._scale_groups = scale_groups(plan)
        self.formats = {n: f for n, f in planned.items() if walk.layer_of(n) is not None}
        # Beside 4 or 6 bits, mxint8's error is too small to be worth the time.
        if any(format.element.bits < 8 for format in self.formats.values()):
            self.formats = {n: f for n, f in self.formats.items() if not f.element.is_integer}
        self._plain = [name for name in planned if name not in self.formats]
        self._ready: dict[str, QuantizedTensor] = {}
        self._next_layer = 0

        with torch.no_grad():
            self._original = walk.embed(ids) if self._is_gptq else None
            self._round_plainly(None)
            self._hidden = walk.embed(ids)

    @torch.no_grad()
    def read(self, name: str) -> QuantizedTensor:
        while name not in self._ready:
            self._calibrate_layer(self._next_layer)
            self._next_layer += 1
        return self._ready.pop(name)

    def _round_plainly(self, layer: int | None) -> None:
        for name in self._plain:
            if self._walk.layer_of(name) == layer:
                self._walk.set(name, self._searched.tensors[name].read())

    def _calibrate_layer(self, index: int) -> None:
        walk = self._walk
        with walk.layer(index) as run:
            if self._original is not None:
                walk.advance(run, self._original)
            self._round_plainly(index)
            names = [name for name in self.formats if walk.layer_of(name) == index]
            stages, has_advanced = self._stages(run, names), False
            for stage in stages:
                module = owner_of(walk.model, stage[0])[0]
                is_last = stage is stages[-1] and len(stage) == 1
                gain = self._gain(run, module) if is_last else None
                if is_experts(module):
                    has_advanced = self._round_experts(run, stage[0].rpartition(".")[0], gain)
                else:
                    self._round_linear(run, stage, gain)
            if not has_advanced:
                walk.advance(run, self._hidden)
        if not self._hidden.isfinite().all():
            raise ValueError(f"layer {index} gives a NaN or an infinity on the calibration text")

    def _stages(self, run: Callable[[Tensor], Tensor], names: list[str]) -> list[list[str]]:
        """In the order of use. Linear layers that read one tensor make a stage together."""
        by_module = {owner_of(self._walk.model, name)[0]: name for name in names}
        inputs: dict[nn.Module, Tensor] = {}
        with contextlib.ExitStack() as stack:
            for module in by_module:
                stack.enter_context(_watching(module, functools.partial(_first, inputs, module)))
            run(self._hidden[:1])
        stages: dict[Any, list[str]] = {}
        for module, x in inputs.items():
            stages.setdefault(module if is_experts(module) else id(x), []).append(by_module[module])
        for name in names:
            if (
                owner_of(self._walk.model, name)[0] not in inputs
            ):  # its weight is used some other way
                self._keep(name, self._searched.tensors[name].read())
        return list(stages.values())

    def _gain(self, run: Callable[[Tensor], Tensor], module: nn.Module) -> float | None:
        """If the layer ends by adding some multiple of this module's output, that multiple."""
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
            # The layer may hold others of the group rounded already, so it cannot give their amax.
            global_scale = self._searched.tensors[name].read().global_scale[None]
        if self._is_gptq:
            return gptq(weights, hessians, format, global_scale)
        return weighted_search(weights, hessians.diagonal(dim1=1, dim2=2), format, global_scale)

    def _weights(self, name: str) -> Tensor:
        return to_quantize(self._walk.model, name, self._walk.model.get_parameter(name).detach())

    def _keep(self, name: str, q: QuantizedTensor) -> None:
        self._ready[name] = q
        self._walk.set(name, q)

    def _round_linear(
        self, run: Callable[[Tensor], Tensor], names: list[str], gain: float | None
    ) -> None:
        module, walk = owner_of(self._walk.model, names[0])[0], self._walk
        original, inputs = self._original if gain else None, []

        def take(x: Tensor) -> None:
            inputs.append(x.flatten(0, -2))
            if original is None:
                raise _Stop

        moments = Moments(self._weights(names[0]))
        fit = Fit(self._weights(names[0]), self.formats[names[0]])
        with _watching(module, take):
            for batch in walk.batches(len(self._hidden)):
                with contextlib.suppress(_Stop):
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
        """Returns whether the hidden states have been taken through the layer on the way."""
        walk, calls = self._walk, []
        module = walk.model.get_submodule(module_name)
        names = [f"{module_name}.{attribute}" for attribute in EXPERT_WEIGHTS]

        def record(*arguments: Tensor, **options: Tensor) -> Tensor:
            calls.append([*arguments, *options.values()][:3])
            return torch.zeros_like(calls[-1][0])

        with replacing_forward(module, record):
            for batch in walk.batches(len(self._hidden)):
                without_experts = run(self._hidden[batch])
                if gain:
                    self._hidden[batch] = without_experts
        routed = ExpertInputs(*(torch.cat(parts) for parts in zip(*calls, strict=True)))
        calls.clear()
        target = None
        if gain and self._original is not None and names[1] in self.formats:
            target = (self._original - self._hidden).flatten(0, 1) / gain, self.formats[names[1]]

        def rounding(name: str) -> Rounding:
            if name in self.formats:
                return functools.partial(self._round, name)
            return self._searched.tensors[name].read()

        weights = [self._weights(name) for name in names]
        *packed, output = calibrate_experts(
            module, routed, weights, [*map(rounding, names)], target
        )
        for name, q in zip(names, packed, strict=True):
            if name in self.formats:
                self._keep(name, q)
        if gain:
            self._hidden += gain * output.view_as(self._hidden)
        return bool(gain)


def _first(inputs: dict[nn.Module, Tensor], module: nn.Module, x: Tensor) -> None:
    inputs.setdefault(module, x)


@contextlib.contextmanager
def _watching(module: nn.Module, take: Callable[[Tensor], None]) -> Iterator[None]:
    """Calls take(x) with the module's input."""

    def hook(_: nn.Module, arguments: tuple[Tensor, ...], options: dict[str, Tensor]) -> None:
        take([*arguments, *options.values()][0])

    with module.register_forward_pre_hook(hook, with_kwargs=True):
        yield
