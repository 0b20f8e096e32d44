"""Quantizes a model layer by layer, using each layer's inputs on a calibration text.

The text passes through the layers as they are quantized, so each layer sees the errors of the
earlier ones. For GPTQ it also passes through the original model, and each layer's last projection
is fitted to the original's output before it is rounded, which cancels part of those errors. For the
method "best", a backward pass through the original first finds what each error costs.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints import Checkpoint, Progress, Stages
from ..checkpoints.values import concatenate
from ..display import listed
from ..formats import Format, get_format
from ..memory import trim_heap
from ..models.fusion import scale_groups
from ..models.layers import expert_weights, is_experts, linear_groups, owner_of
from ..models.packing import checked_for_packing
from ..models.plan import Plan
from ..ops.codec import dequantize, quantize
from ..tensor import QuantizedTensor
from .annealing import anneal
from .backward import run_backward, trace_uses
from .expert_calibration import ExpertCalibration, Solver, ends_in_down
from .journal import Journal
from .layerwise import Call, CannotRun, Layerwise, replacing_forward, tensors_in, watching
from .linear_calibration import LinearStatistics, gather_gradients, gather_inputs
from .passes import Passes
from .projections import Projections
from .rounding import gptq, weighted_search
from .statistics import Fit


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
        message = f"calibration does not apply to {reason}; they get searched scales alone"
        warnings.warn(f"{message}: {listed(names)}", stacklevel=1)


class Calibration:
    """Quantizes each layer on demand, calibrating on `batches` of ids [windows, length].

    `searched` is the model quantized by scale search alone; it supplies the uncalibrated weights,
    and the activation format. Steps that the `journal` holds are not done again.
    """

    def __init__(
        self,
        source: Checkpoint,
        searched: Checkpoint,
        plan: Plan,
        method: str,
        batches: Sequence[Tensor],
        device: torch.device | str,
        journal: Journal,
        stages: Stages,
    ) -> None:
        self._searched, self._method, self._journal = searched, method, journal
        self._activation_format = searched.record.activation_format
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

        packed = {*planned, *(name for name, own in source.tensors.items() if own.is_packed)}
        self._projections = Projections(runner, packed)

        if method == "best":
            self._measure_gradients(batches, stages("Measuring gradients"))
        self._original = None if method == "search" else Passes(runner, batches)
        self._load_uncalibrated(None)
        # The last batch repeats one window, on which each layer's structure is probed.
        self._passes = Passes(runner, [*batches, batches[0][:1]])

    def _measure_gradients(self, batches: Sequence[Tensor], progress: Progress) -> None:
        """Stores the gradient at each layer's output in the journal, at a byte for each value."""
        journal, layers = self._journal, []

        def store(batch: int, layer: int, gradient: Tensor) -> None:
            journal.write(f"gradient-{batch}-{layer}", {"": quantize(gradient, "mxint8")})
            layers.append(layer)

        def is_done(batch: int) -> bool:
            stored = journal.read(f"backward-{batch}").get("")
            return stored is not None and all(
                f"gradient-{batch}-{layer}" in journal or f"layer-{layer}" in journal
                for layer in stored.tolist()
            )

        def report(batch: int, done: int, total: int) -> None:
            progress(batch * total + done, len(batches) * total)

        for batch, ids in enumerate(batches):
            if not is_done(batch):
                own = functools.partial(report, batch), functools.partial(store, batch)
                run_backward(self._runner, ids, *own, seed=batch)
                journal.write(f"backward-{batch}", {"": torch.tensor(layers)})
                layers.clear()
                trim_heap()
        progress(1, 1)

    def _gradients(self, calls: list[Call]) -> Iterator[Tensor]:
        """Yields the gradient at each call's hidden states."""
        for batch, call in enumerate(calls):
            (q,) = self._journal.read(f"gradient-{batch}-{call.index}").values()
            yield dequantize(q.to(self._runner.device))

    def _has_gradients(self, calls: list[Call]) -> bool:
        steps = (f"gradient-{batch}-{call.index}" for batch, call in enumerate(calls))
        return all(step in self._journal for step in steps)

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
        self._journal.close()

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
        finished = self._journal.read(step := f"layer-{index}") if names else {}
        finished = {name: q.to(runner.device) for name, q in finished.items()}
        stages = self._stages(probe, names)
        for stage in stages:
            module = owner_of(runner.model, stage[0])[0]
            is_last = stage is stages[-1] and len(stage) == 1 and _can_fit(module)
            gain = _residual_gain(probe, module) if is_last else None
            with self._projections.rounding_activations(self._activation_format):
                if is_experts(module):
                    results = self._round_experts(calls, stage[0], gain, targets, finished)
                elif finished:
                    for name in stage:
                        self._keep(name, finished[name])
                else:
                    self._round_linear(calls, stage, gain, targets)
        del calls, targets
        with self._projections.rounding_activations(self._activation_format):
            hidden = self._passes.advance(lambda i, c: results[i] if i < len(results) else c.run())
        runner.load(None)
        trim_heap()
        if not all(batch.isfinite().all() for batch in hidden):
            raise ValueError(f"layer {index} gives a NaN or an infinity on the calibration text")
        if names and not finished and self._journal.is_lasting:
            self._journal.write(step, {name: self._ready[name] for name in names})
        for batch in range(len(hidden)) if names else ():
            self._journal.remove(f"gradient-{batch}-{index}")

    def _stages(self, probe: Call, names: list[str]) -> list[list[str]]:
        """Groups the weights in order of use. Linear layers that share an input form one stage."""
        by_module = {owner_of(self._runner.model, name)[0]: name for name in names}
        inputs: dict[nn.Module, Tensor] = {}
        with contextlib.ExitStack() as hooks:
            for module in by_module:
                take = functools.partial(inputs.setdefault, module)
                hooks.enter_context(watching(module, take))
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

    def _round(
        self, name: str, weights: Tensor, hessians: Tensor, output_hessians: Tensor | None
    ) -> QuantizedTensor:
        format, global_scale = self.formats[name], None
        is_split = linear_groups(owner_of(self._runner.model, name)[0]) > 1
        if name in self._scale_groups or (is_split and format.has_global_scale):
            # These rows share their global scale with others, which may be rounded already. So the
            # scale comes from `searched`, where it was computed from the original weights.
            shared = self._read_searched(name).global_scale
            assert shared is not None
            global_scale = shared.repeat(len(weights), 1, 1)
        if self._method == "best":
            return anneal(weights, hessians, output_hessians, format, global_scale)
        if self._method == "gptq":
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
        modules = [owner_of(self._runner.model, name)[0] for name in names]
        first, fit, error_of = self._weights(names[0]), None, None
        if gain and targets:
            fit = Fit(first, self.formats[names[0]])
            error_of = functools.partial(_error, targets, gain)
        if self._has_gradients(calls):
            statistics = {module: LinearStatistics(module, first, fit) for module in modules}
            gather_gradients(calls, self._gradients(calls), statistics, error_of)
        else:
            statistics = dict.fromkeys(modules, LinearStatistics(modules[0], first, fit))
            gather_inputs(calls, modules[0], statistics[modules[0]], error_of)
        for name, own in zip(names, statistics.values(), strict=True):
            groups = self._round(name, own.fitted(self._weights(name)), *own.hessians())
            q = concatenate([groups[group] for group in range(len(groups))], 0)
            assert isinstance(q, QuantizedTensor)
            self._keep(name, q)

    def _round_experts(
        self,
        calls: list[Call],
        one_name: str,
        gain: float | None,
        targets: list[Tensor] | None,
        finished: dict[str, QuantizedTensor],
    ) -> list[Any]:
        """Calibrates the experts. Given a gain, returns the calls' results, to save a run.

        `finished` weights take the same path, so that a resumed run gets the very same results.
        """
        module = owner_of(self._runner.model, one_name)[0]
        names = [f"{one_name.rpartition('.')[0]}.{own}" for own in expert_weights(module)]
        weights = [self._weights(name) for name in names]
        inputs: list[list[Tensor]] = []
        results, gradients = [], []
        is_weighted = not finished and self._has_gradients(calls)

        def record(*arguments: Tensor, **options: Tensor) -> Tensor:
            inputs.append([*arguments, *options.values()][:3])
            return inputs[-1][0].new_zeros(len(inputs[-1][0]), weights[-1].shape[1])

        if is_weighted and not gain:
            for call, gradient in zip(calls, self._gradients(calls), strict=True):
                for use in trace_uses(call, [module], gradient)[1]:
                    inputs.append(use.inputs[:3])
                    gradients.append(use.gradient.bfloat16())
        else:
            with replacing_forward(module, record):
                for call in calls:
                    if gain:
                        results.append(call.run())
                    else:
                        call.copied().run()
            if is_weighted:  # The module's output goes straight into the layer's.
                gradients = [own.flatten(0, -2).bfloat16() for own in self._gradients(calls)]
        routed = [torch.cat(parts) for parts in zip(*inputs, strict=True)]
        joined = torch.cat(gradients) if gradients else None
        experts = ExpertCalibration(module, routed, weights, joined, self._activation_format)
        del inputs[:], gradients, routed
        trim_heap()

        hidden, target = [tensors_in(result)[0] for result in results], None
        if gain and targets and names[-1] in self.formats and not finished:
            errors = [_error(targets, gain, *own).flatten(0, -2) for own in enumerate(hidden)]
            target = torch.cat(errors), self.formats[names[-1]]
            del errors

        def solver(name: str) -> Solver | QuantizedTensor:
            if name not in self.formats:
                return self._read_searched(name)
            return finished[name] if finished else functools.partial(self._round, name)

        packed = experts.quantize([solver(name) for name in names], target)
        for name, q in zip(names, packed, strict=True):
            if name in self.formats:
                self._keep(name, q)
        if gain:
            parts = experts.output(packed[-1]).split([own.shape[:-1].numel() for own in hidden])
            for batch, part in zip(hidden, parts, strict=True):
                batch += gain * part.view_as(batch)
        return results


def _error(targets: list[Tensor], gain: float, batch: int, hidden: Tensor) -> Tensor:
    """Returns what a layer's last projection must add to its output to match the original."""
    return (targets[batch] - hidden) / gain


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
