"""Quantizes a model layer by layer, using each layer's inputs on a calibration text.

The text passes through the layers as they are quantized, so each layer sees the errors of the
earlier ones. For GPTQ it also passes through the original model, and each layer's last projection
is fitted to the original's output before it is rounded, which cancels part of those errors.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints import Checkpoint
from ..checkpoints.values import concatenate
from ..display import listed
from ..formats import Format, get_format
from ..models.fusion import scale_groups
from ..models.layers import expert_weights, is_experts, linear_groups, owner_of
from ..models.packing import checked_for_packing
from ..models.plan import Plan
from ..tensor import QuantizedTensor
from .expert_calibration import Quantizer, calibrate_experts, ends_in_down
from .layerwise import Call, CannotRun, Layerwise, StopForward, replacing_forward, tensors_in
from .passes import Passes, batches_of
from .rounding import gptq, weighted_search
from .statistics import Fit, Moments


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
        self._runner = runner = Layerwise(source, device)
        planned = {w.names[0]: get_format(format) for w, format in plan if not w.in_tower}
        self._scale_groups = scale_groups(plan)
        matrices = [w.names[0] for w, _ in plan if w.kind != "embeddings" and not w.in_tower]
        inside = {name: planned[name] for name in matrices if runner.layer_of(name) is not None}
        self.formats = _formats_to_calibrate(inside)
        self._uncalibrated = [name for name in planned if name not in self.formats]
        kinds = sorted({planned[name].name for name in self._uncalibrated})
        _warn_uncalibrated(self._uncalibrated, f"these weights in {', '.join(kinds)}")
        towers = [weight.names[0] for weight, _ in plan if weight.in_tower]
        _warn_uncalibrated(towers, "the towers, which text does not pass through")
        self._waiting = dict.fromkeys(self.formats)
        self._ready: dict[str, QuantizedTensor] = {}

        self._original = Passes(runner, batches_of(ids)) if is_gptq else None
        self._load_uncalibrated(None)
        # The last batch repeats one window, on which each layer's structure is probed.
        self._passes = Passes(runner, [*batches_of(ids), ids[:1]])

    @torch.no_grad()
    def read(self, name: str) -> QuantizedTensor:
        try:
            while name in self._waiting and (index := self._passes.layer) is not None:
                self._calibrate_layer(index)
        except BaseException:
            self._close()
            raise
        if name in self._waiting:
            _warn_uncalibrated(list(self._waiting), "weights whose layers the model does not call")
            self._waiting.clear()
        if not self._waiting:
            self._close()
        return self._ready.pop(name) if name in self._ready else self._read_searched(name)

    def _close(self) -> None:
        self._passes.close()
        if self._original is not None:
            self._original.close()

    def _read_searched(self, name: str) -> QuantizedTensor:
        return self._searched.tensors[name].read()

    def _load_uncalibrated(self, layer: int | None) -> None:
        for name in self._uncalibrated:
            if self._runner.layer_of(name) == layer:
                self._runner.set(name, self._read_searched(name))

    def _calibrate_layer(self, index: int) -> None:
        """Calibrates a layer at its first call. If the model loops, later calls use its floats."""
        runner, targets = self._runner, None
        runner.load(index)
        if self._original is not None:
            if self._original.layer != index:
                raise CannotRun(runner.source.name, "rounding changes the order of its layers")
            targets = self._original.advance()
        self._load_uncalibrated(index)
        names = [name for name in self._waiting if runner.layer_of(name) == index]
        *calls, probe = self._passes.states
        results: list[Any] = []  # The layer's results, if calibrating it computes them anyway.
        stages = self._stages(probe, names)
        for stage in stages:
            module = owner_of(runner.model, stage[0])[0]
            is_last = stage is stages[-1] and len(stage) == 1 and _can_fit(module)
            gain = _residual_gain(probe, module) if is_last else None
            if is_experts(module):
                results = self._round_experts(calls, stage[0].rpartition(".")[0], gain, targets)
            else:
                self._round_linear(calls, stage, gain, targets)
        del calls, targets
        hidden = self._passes.advance(lambda i, c: results[i] if i < len(results) else c.run())
        runner.load(None)
        if not all(batch.isfinite().all() for batch in hidden):
            raise ValueError(f"layer {index} gives a NaN or an infinity on the calibration text")

    def _stages(self, probe: Call, names: list[str]) -> list[list[str]]:
        """Groups the weights in order of use. Linear layers that share an input form one stage."""
        by_module = {owner_of(self._runner.model, name)[0]: name for name in names}
        inputs: dict[nn.Module, Tensor] = {}
        with contextlib.ExitStack() as hooks:
            for module in by_module:
                take = functools.partial(inputs.setdefault, module)
                hooks.enter_context(_watching(module, take))
            probe.copied().run()
        stages: dict[Any, list[str]] = {}
        for module, x in inputs.items():
            is_alone = is_experts(module) or linear_groups(module) > 1
            stages.setdefault(module if is_alone else id(x), []).append(by_module[module])
        uncalled = [n for n in names if owner_of(self._runner.model, n)[0] not in inputs]
        _warn_uncalibrated(uncalled, "weights whose modules the model does not call")
        for name in uncalled:
            self._keep(name, self._read_searched(name))
        return list(stages.values())

    def _round(self, name: str, weights: Tensor, hessians: Tensor) -> QuantizedTensor:
        format, global_scale = self.formats[name], None
        is_split = linear_groups(owner_of(self._runner.model, name)[0]) > 1
        if name in self._scale_groups or (is_split and format.has_global_scale):
            # These rows share their global scale with others, which may be rounded already. So the
            # scale comes from `searched`, where it was computed from the original weights.
            shared = self._read_searched(name).global_scale
            assert shared is not None
            global_scale = shared.repeat(len(weights), 1, 1)
        if self._is_gptq:
            return gptq(weights, hessians, format, global_scale)
        return weighted_search(weights, hessians.diagonal(dim1=1, dim2=2), format, global_scale)

    def _weights(self, name: str) -> Tensor:
        model = self._runner.model
        return checked_for_packing(model, name, model.get_parameter(name).detach())

    def _keep(self, name: str, q: QuantizedTensor) -> None:
        self._ready[name] = q
        del self._waiting[name]
        self._runner.set(name, q)

    def _round_linear(
        self, calls: list[Call], names: list[str], gain: float | None, targets: list[Tensor] | None
    ) -> None:
        module, first = owner_of(self._runner.model, names[0])[0], self._weights(names[0])
        # Each group of a grouped layer's rows has inputs of its own.
        moments = [Moments(first) for _ in range(linear_groups(module))]
        fit = Fit(first, self.formats[names[0]]) if gain and targets else None
        inputs = []

        def take(x: Tensor) -> None:
            inputs.append(x.reshape(-1, len(moments), x.shape[-1]))
            if fit is None:
                raise StopForward

        with _watching(module, take):
            for batch, call in enumerate(calls):
                with contextlib.suppress(StopForward):
                    output = tensors_in(call.copied().run())[0]
                for x in inputs:
                    for group, own in enumerate(moments):
                        own.add(x[:, group])
                    if fit and gain and targets:
                        fit.add(x[:, 0], (targets[batch] - output).flatten(0, -2) / gain)
                inputs.clear()

        hessians = torch.stack([own.hessian() for own in moments])
        for name in names:
            weights = self._weights(name)
            if fit:
                weights = weights + fit.change(moments[0])
            groups = self._round(name, weights.unflatten(0, (len(moments), -1)), hessians)
            q = concatenate([groups[group] for group in range(len(moments))], 0)
            assert isinstance(q, QuantizedTensor)
            self._keep(name, q)

    def _round_experts(
        self, calls: list[Call], module_name: str, gain: float | None, targets: list[Tensor] | None
    ) -> list[Any]:
        """Calibrates the experts. Given a gain, returns the calls' results, to save a run."""
        module, inputs, results = self._runner.model.get_submodule(module_name), [], []
        names = [f"{module_name}.{attribute}" for attribute in expert_weights(module)]
        weights = [self._weights(name) for name in names]

        def record(*arguments: Tensor, **options: Tensor) -> Tensor:
            inputs.append([*arguments, *options.values()][:3])
            return inputs[-1][0].new_zeros(len(inputs[-1][0]), weights[-1].shape[1])

        with replacing_forward(module, record):
            for call in calls:
                if gain:
                    results.append(call.run())
                else:
                    call.copied().run()
        routed = [torch.cat(parts) for parts in zip(*inputs, strict=True)]
        inputs.clear()
        hidden, target = [tensors_in(result)[0] for result in results], None
        if gain and targets and names[-1] in self.formats:
            errors = ((a - b).flatten(0, -2) / gain for a, b in zip(targets, hidden, strict=True))
            target = torch.cat(list(errors)), self.formats[names[-1]]

        def quantizer(name: str) -> Quantizer:
            if name in self.formats:
                return functools.partial(self._round, name)
            return self._read_searched(name)

        quantizers = [quantizer(name) for name in names]
        packed, output = calibrate_experts(module, routed, weights, quantizers, target)
        for name, q in zip(names, packed, strict=True):
            if name in self.formats:
                self._keep(name, q)
        if gain and output:
            parts = output().split([batch.shape[:-1].numel() for batch in hidden])
            for batch, part in zip(hidden, parts, strict=True):
                batch += gain * part.view_as(batch)
        return results


def _can_fit(module: nn.Module) -> bool:
    if is_experts(module):
        return ends_in_down(module, len(expert_weights(module)))
    return linear_groups(module) == 1


def _residual_gain(probe: Call, module: nn.Module) -> float | None:
    """If the layer ends by adding g times this module's output to the residual, returns g.

    Nothing else that the layer hands on may depend on that output.
    """
    outputs = []

    def run_with(factor: float) -> list[Tensor]:
        def scale(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            outputs.append(output.flatten())
            return factor * output

        with module.register_forward_hook(scale):
            call = probe.copied()
            return tensors_in((call.run(), call.arguments, call.options))

    (whole, *state), (without, *other_state) = run_with(1), run_with(0)
    added = (whole - without).flatten()
    if len(outputs) != 2 or outputs[0].shape != added.shape or not added.any():
        return None
    if not all(map(torch.equal, state, other_state)):
        return None
    gain = float(added.double() @ outputs[0].double() / outputs[0].double().square().sum())
    return gain if (added - gain * outputs[0]).norm() < 1e-3 * added.norm() else None


@contextlib.contextmanager
def _watching(module: nn.Module, take: Callable[[Tensor], object]) -> Iterator[None]:
    """Calls take(x) with the input of each forward call of `module` inside the `with` block."""

    def hook(_: nn.Module, arguments: tuple[Tensor, ...], options: dict[str, Tensor]) -> None:
        take([*arguments, *options.values()][0])

    with module.register_forward_pre_hook(hook, with_kwargs=True):
        yield
