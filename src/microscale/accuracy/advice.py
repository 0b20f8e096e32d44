"""Suggests a named recipe or a method that would serve a model better than the given one."""

import warnings

from ..checkpoints import Checkpoint
from ..display import size_text
from ..formats import get_format
from ..models.layers import packed_shape
from ..models.plan import Plan
from ..models.recipe import Recipe, to_recipe
from .methods import check_method


def advise(source: Checkpoint, recipe: Recipe) -> None:
    """Warns if a plain format's name is a poor choice. `source` is the model before the recipe."""
    name = recipe.linear
    is_plain = name == recipe.experts and recipe.embeddings is None and not recipe.overrides
    if name is None or not is_plain or any(stored.is_packed for stored in source.tensors.values()):
        return
    better = f"{name}_moe" if source.has_experts else f"{name}_dense"
    own, other = _nbytes(source, recipe), _nbytes(source, to_recipe(better))
    sizes = f"{size_text(other)} in memory, not {size_text(own)}"
    # With 8-bit linear layers, the `_moe` recipe gains too little there to make up for embeddings.
    if source.has_experts and other < own and get_format(name).element.bits < 8:
        warnings.warn(
            f"the recipe {better} would be both smaller ({sizes}) and closer to the original: it "
            "packs the embeddings, and gives attention 8 bits",
            stacklevel=1,
        )
    elif not source.has_experts and other < 0.8 * own:
        warnings.warn(f"the recipe {better} packs the embeddings too: {sizes}", stacklevel=1)


def advise_method(recipe: Recipe, plan: Plan) -> None:
    """Warns if a plan that is rounded to nearest has 4-bit weights that calibration can improve."""
    try:
        check_method("best", recipe, None)
    except ValueError:
        return
    formats = {get_format(name) for weight, name in plan if weight.kind != "embeddings"}
    if any(format.element.bits == 4 for format in formats):
        warnings.warn(
            "4-bit weights are rounded to nearest; --method best takes far longer, but writes the "
            "same formats with about half of the loss",
            stacklevel=1,
        )


def _nbytes(source: Checkpoint, recipe: Recipe) -> int:
    total = 0
    for name, stored in source.tensors.items():
        weight = source.packable.get(name)
        if weight and not weight.in_tower and (format := getattr(recipe, weight.kind)):
            total += get_format(format).nbytes(packed_shape(source.skeleton, name))
        else:
            total += stored.count * source.skeleton.config.dtype.itemsize
    return total
