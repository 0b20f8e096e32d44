"""Chooses MXFP4, MXFP6 or MXFP8 for each weight, to meet a limit on size or on KL."""

import dataclasses
import glob
import itertools
import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..checkpoints import Checkpoint, SizeEstimator, Stages, plan_for, quantized
from ..display import size_text
from ..formats import get_format
from ..models.recipe import Recipe
from ..ops.codec import dequantize, quantize
from .calibration_text import calibration_ids, warn_if_short
from .layerwise import find_stack, layer_index, load_float32
from .reference import Distance, Reference
from .sensitivity import visit_sensitivities
from .text import Text

LADDER = ("mxfp4", "mxfp6_e2m3", "mxfp8_e4m3")
_TOKENS = 8192  # half are used to choose the formats, and the other half to validate the choice
_SPREAD = 8  # Neighbouring windows are alike, so they are taken from this many times as much text.
# In standard errors. Other text has an error of its own, so this is 1.8 errors of the difference.
_MARGIN = 2.5
_MAX_TRIALS = 6
_AIM = 0.97  # the search aims at this fraction of the KL limit, so that its picks tend to pass


class Option(NamedTuple):
    nbytes: int
    kl: float  # as predicted from the weight's sensitivity


Options = dict[str, dict[str, Option]]  # by weight, then by format
Mix = dict[str, str]  # each weight's format


def default_recipe(source: Checkpoint) -> Recipe:
    if source.has_experts:
        return Recipe("mxfp4", "mxint8", "mxint8")
    return Recipe(None, "mxfp4", "mxint8")


class Budget:
    """Chooses a LADDER format for each decoder-layer weight that `recipe` already gives one."""

    def __init__(
        self, source: Checkpoint, recipe: Recipe, sizes: SizeEstimator, device: torch.device | str
    ) -> None:
        self._source, self._recipe, self._sizes, self._device = source, recipe, sizes, device
        layers = find_stack(source.skeleton, source.name)
        with warnings.catch_warnings(action="ignore"):  # the chosen recipe's plan warns, once
            plan = plan_for(source, recipe)
        self._open = [
            weight.names[0]
            for weight, format in plan
            if get_format(format).name in LADDER
            and all(layer_index(layers, name) is not None for name in weight.names)
        ]
        if not self._open and any(stored.is_packed for stored in source.tensors.values()):
            raise ValueError(
                f"{source.name} is quantized already, as the recipe says, so a budget has nothing "
                "to choose; start from the unquantized original"
            )
        if not self._open:
            raise ValueError("a budget chooses among mxfp4, mxfp6 and mxfp8; the recipe has none")
        smallest = self._quantized(dict.fromkeys(self._open, LADDER[0]))
        self._smallest = sizes.total(smallest)
        self._fixed = self._smallest - sum(sizes.expected(smallest, name) for name in self._open)

    def choose(
        self, text: Text | None, max_bytes: int | None, max_kl: float | None, stages: Stages
    ) -> tuple[Recipe, Distance]:
        """Returns the chosen recipe, and its error on held-out text with round-to-nearest."""
        if max_bytes is not None and max_bytes < self._smallest:
            raise ValueError(
                f"no mix fits in {size_text(max_bytes)}; the smallest, all in MXFP4, takes "
                f"{math.ceil(self._smallest / 1e4) / 100:g} MB"
            )
        tokens = _TOKENS if text is None else _SPREAD * _TOKENS
        ids = calibration_ids(self._source, text, tokens, self._device, stages)
        count = min(len(ids), _TOKENS // ids.shape[1])
        ids = ids[torch.arange(count) * len(ids) // count]
        if len(ids) < 2:
            raise ValueError(
                "the text is too short: a budget needs a window to choose on, and one more"
            )
        warn_if_short(ids, _TOKENS)
        seen, unseen = ids[1::2], ids[::2]
        options = self._measure_options(seen, stages)
        ceiling = math.inf if max_bytes is None else max_bytes - self._fixed
        mixes = frontier(options, ceiling)
        progress = stages("The original")
        with Reference(self._source, unseen, len(unseen), self._device, progress) as reference:

            def measure(mix: Mix) -> Distance:
                model = load_float32(self._quantized(mix), None, self._device)
                return reference.measure(model, stages("Confirming"))

            if max_kl is None:
                return self._as_recipe(mixes[-1]), measure(mixes[-1])
            predicted = [sum(options[n][f].kl for n, f in mix.items()) for mix in mixes]
            index, distance = cheapest_within(predicted, max_kl, lambda i: measure(mixes[i]))
        if distance.kl > max_kl:
            size = size_text(self._fixed + sum(options[n][f].nbytes for n, f in mixes[-1].items()))
            mix = "mix" if max_bytes is None else f"mix within {size_text(max_bytes)}"
            raise ValueError(
                f"no {mix} reaches a KL of {max_kl:g}; the best, of {size}, has {distance.kl:.3g}"
            )
        if _cautious(distance) > max_kl:
            message = f"even the largest mix is barely under a KL of {max_kl:g}"
            warnings.warn(f"{message}, so other text may exceed that", stacklevel=1)
        return self._as_recipe(mixes[index]), distance

    def _measure_options(self, ids: Tensor, stages: Stages) -> Options:
        options: Options = {name: {} for name in self._open}

        def visit(name: str, values: Tensor, cost: Tensor) -> None:
            for format in LADDER:
                q = quantize(values, format, self._recipe.scale_rule)
                kl = dequantize(q).sub_(values).square_().mul_(cost).sum()
                options[name][format] = Option(self._sizes.exact(q), float(kl))

        progress = stages("Measuring sensitivity")
        visit_sensitivities(self._source, self._open, ids, self._device, visit, progress)
        return options

    def _quantized(self, mix: Mix) -> Checkpoint:
        with warnings.catch_warnings(action="ignore"):  # every trial would repeat the same warnings
            return quantized(self._source, self._as_recipe(mix), self._device)

    def _as_recipe(self, mix: Mix) -> Recipe:
        chosen = {glob.escape(name): format for name, format in mix.items()}
        kept = {p: format for p, format in self._recipe.overrides.items() if p not in chosen}
        return dataclasses.replace(self._recipe, overrides=kept | chosen)


def frontier(options: Options, ceiling: float) -> list[Mix]:
    """Lists format mixes, smallest first. Each upgrades the weight that saves most KL per byte."""
    mix = {name: min(own, key=own.__getitem__) for name, own in options.items()}
    mixes, size = [mix], sum(options[name][format].nbytes for name, format in mix.items())
    while True:
        steps = []
        for name, format in itertools.product(mix, LADDER):
            now, then = options[name][mix[name]], options[name][format]
            more, saved = then.nbytes - now.nbytes, now.kl - then.kl
            if saved > 0 and size + more <= ceiling:
                steps.append((saved / max(more, 1), name, format, more))
        if not steps:
            return mixes
        _, name, format, more = max(steps)
        mix, size = mix | {name: format}, size + more
        mixes.append(mix)


def _cautious(distance: Distance) -> float:
    return distance.kl + _MARGIN * distance.kl_standard_error


def cheapest_within(
    predicted: list[float], limit: float, measure: Callable[[int], Distance]
) -> tuple[int, Distance]:
    """Returns the index and Distance of the smallest mix measured within `limit`, or the largest.

    Each measurement rescales the `predicted` KLs. KL must meet `limit` with a margin, because the
    user's text is another sample, and picking a mix for passing favours low measurements.
    """
    trials: dict[int, Distance] = {}
    too_lossy, enough, factor, failures = -1, len(predicted), 1.0, 0
    while enough - too_lossy > 1 and len(trials) < _MAX_TRIALS:
        between = range(too_lossy + 1, enough)
        index = next((i for i in between if factor * predicted[i] <= _AIM * limit), between[-1])
        if failures >= _MAX_TRIALS // 2:
            # Rescaling creeps if much of the KL is a floor, as it is with rounded activations.
            index = between[len(between) // 2]
        trials[index] = found = measure(index)
        cautious = _cautious(found)
        factor = cautious / max(predicted[index], 1e-30)
        too_lossy, enough = (too_lossy, index) if cautious <= limit else (index, enough)
        failures += cautious > limit
        if _AIM**3 * limit <= cautious <= limit:
            break
    index = min(enough, len(predicted) - 1)
    return index, trials.get(index) or measure(index)
