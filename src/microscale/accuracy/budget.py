"""Chooses MXFP4, MXFP6 or MXFP8 for each weight, to meet a limit on size or on KL."""

import dataclasses
import glob
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..checkpoints import (
    Checkpoint,
    SizeEstimator,
    Stages,
    load_weights,
    plan_for,
    quantized,
    with_new_skeleton,
)
from ..display import size_text
from ..formats import get_format
from ..models.recipe import Recipe
from ..ops.codec import dequantize, quantize
from .layerwise import layer_prefix
from .reference import Distance, Reference
from .sensitivity import visit_sensitivities
from .text import Text, gathered

LADDER = ("mxfp4", "mxfp6_e2m3", "mxfp8_e4m3")
_TOKENS = 8192  # half to choose on, and half to confirm on
_MOST_TRIALS = 6
_AIM = 0.97  # of the limit, so that the next trial is likely to be under it


class Option(NamedTuple):
    nbytes: int
    kl: float  # predicted


Options = dict[str, dict[str, Option]]  # by weight, then by format
Mix = dict[str, str]


class Choice(NamedTuple):
    recipe: Recipe
    distance: Distance  # with rounding to nearest, on text that the choice did not see


def default_recipe(source: Checkpoint) -> Recipe:
    if source.has_experts:
        return Recipe("mxfp4", "mxint8", "mxint8")
    return Recipe(None, "mxfp4", "mxint8")


class Budget:
    """The weights that `recipe` puts in a format of the ladder are free; the others stay."""

    def __init__(
        self, source: Checkpoint, recipe: Recipe, scale: SizeEstimator, device: torch.device | str
    ) -> None:
        self._source, self._recipe, self._sizes, self._device = source, recipe, scale, device
        prefix = layer_prefix(source)
        self._free = [
            weight.names[0]
            for weight, format in plan_for(source, recipe)
            if get_format(format).name in LADDER and weight.names[0].startswith(prefix)
        ]
        if not self._free:
            raise ValueError("a budget chooses among mxfp4, mxfp6 and mxfp8; the recipe has none")
        smallest = quantized(source, self._as_recipe(dict.fromkeys(self._free, LADDER[0])), device)
        self._smallest = scale.total(smallest)
        self._fixed = self._smallest - sum(scale.expected(smallest, name) for name in self._free)

    def _check_size(self, max_bytes: int) -> None:
        if max_bytes < self._smallest:
            raise ValueError(
                f"no mix fits in {size_text(max_bytes)}; the smallest, all in MXFP4, takes "
                f"{math.ceil(self._smallest / 1e4) / 100:g} MB"
            )

    def choose(
        self, text: Text | None, max_bytes: int | None, max_kl: float | None, stages: Stages
    ) -> Choice:
        if max_bytes is not None:
            self._check_size(max_bytes)
        ids = gathered(self._source, text, _TOKENS, self._device, stages)
        if len(ids) < 2:
            raise ValueError(
                "the text is too short: a budget needs a window to choose on, and one more"
            )
        seen, unseen = ids[: len(ids) // 2], ids[len(ids) // 2 :]
        options = self._measure_options(seen, stages)
        ceiling = math.inf if max_bytes is None else max_bytes - self._fixed
        mixes = frontier(options, ceiling)
        with Reference(
            self._source, unseen, len(unseen), self._device, stages("The original")
        ) as check:

            def measure(mix: Mix) -> Distance:
                packed = quantized(self._source, self._as_recipe(mix), self._device)
                model = load_weights(with_new_skeleton(packed, torch.float32), None, self._device)
                return check.measure(model, stages("Confirming"))

            if max_kl is None:
                return Choice(self._as_recipe(mixes[-1]), measure(mixes[-1]))
            predicted = [sum(options[n][f].kl for n, f in mix.items()) for mix in mixes]
            index, distance = cheapest_within(predicted, max_kl, lambda i: measure(mixes[i]))
        if distance.kl > max_kl:
            size = size_text(self._fixed + sum(options[n][f].nbytes for n, f in mixes[-1].items()))
            raise ValueError(
                f"no mix reaches a KL of {max_kl:g}; the best, of {size}, has {distance.kl:.3g}"
            )
        return Choice(self._as_recipe(mixes[index]), distance)

    def _measure_options(self, ids: Tensor, stages: Stages) -> Options:
        options: Options = {name: {} for name in self._free}

        def visit(name: str, values: Tensor, cost: Tensor) -> None:
            for format in LADDER:
                q = quantize(values, format, self._recipe.scale_rule)
                kl = dequantize(q).sub_(values).square_().mul_(cost).sum()
                options[name][format] = Option(self._sizes.exact(q), float(kl))

        progress = stages("Measuring sensitivity")
        visit_sensitivities(self._source, self._free, ids, self._device, visit, progress)
        return options

    def _as_recipe(self, mix: Mix) -> Recipe:
        chosen = {glob.escape(name): format for name, format in mix.items()}
        kept = {p: format for p, format in self._recipe.overrides.items() if p not in chosen}
        return dataclasses.replace(self._recipe, overrides=kept | chosen)


def frontier(options: Options, ceiling: float) -> list[Mix]:
    """From the smallest mix up, each time with the step that saves most KL for its bytes."""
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


def cheapest_within(
    predicted: list[float], limit: float, measure: Callable[[int], Distance]
) -> tuple[int, Distance]:
    """The first mix that a few trials show to be within the limit, or else the last.

    Each trial scales the predictions for the next. A mix must pass by its standard error, since
    the one that is picked for passing was likely lucky.
    """
    trials: dict[int, Distance] = {}
    too_lossy, enough, factor = -1, len(predicted), 1.0
    while enough - too_lossy > 1 and len(trials) < _MOST_TRIALS:
        between = range(too_lossy + 1, enough)
        index = next((i for i in between if factor * predicted[i] <= _AIM * limit), between[-1])
        trials[index] = found = measure(index)
        cautious = found.kl + found.kl_standard_error
        factor = cautious / max(predicted[index], 1e-30)
        too_lossy, enough = (too_lossy, index) if cautious <= limit else (index, enough)
        if _AIM**3 * limit <= cautious <= limit:
            break
    index = min(enough, len(predicted) - 1)
    return index, trials.get(index) or measure(index)
