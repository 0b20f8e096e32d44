"""Lazy transforms of a Checkpoint, such as quantizing. The work happens as tensors are read."""

import dataclasses
import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from ..display import dtype_name
from ..formats import get_format
from ..models.fusion import shared_amax
from ..models.layers import Weight, from_moe_order, is_experts, owner_of, packed_shape
from ..models.packing import checked_for_packing
from ..models.plan import Plan, describe_origin, make_plan
from ..models.recipe import Recipe
from ..ops.codec import dequantize, quantize, quantize_with_amax
from ..tensor import QuantizedTensor
from .checkpoint import AnyTensor, Checkpoint, LazyTensor, Record
from .skeleton import parameter_dtype, skeleton_like
from .values import is_exact_in, join_runs

_REQUANTIZED = "requantized_from"  # The record lists the earlier formats under this key.


def with_new_skeleton(source: Checkpoint, dtype: torch.dtype | None) -> Checkpoint:
    """Returns the checkpoint with a new meta-device model, since loading fills that in place."""
    return dataclasses.replace(source, skeleton=skeleton_like(source.skeleton, source.name, dtype))


def _in_other_formats(source: Checkpoint, plan: Plan) -> dict[str, str]:
    """Returns the stored format of each weight that is quantized, but not as the plan says."""
    found = {}
    for weight, format in plan:
        stored = source.tensors[weight.names[0]]
        own = stored.format if stored.is_packed else stored.expanded_from
        if own not in (None, get_format(format).name):
            found[weight.names[0]] = str(own)
    return found


def plan_for(source: Checkpoint, recipe: Recipe) -> Plan:
    """Plans the weights that are not packed yet. Packed weights must already match the recipe."""
    plan = make_plan(source.skeleton, recipe)
    others = _in_other_formats(source, plan)
    for weight, format in plan:
        if (name := weight.names[0]) in others:
            raise ValueError(
                f"{source.name} is quantized already: {name} is {others[name]}, not {format}; "
                "leave out the recipe, start from the unquantized original, or round a second "
                "time with --requantize (requantize=True)"
            )
    return [entry for entry in plan if not source.tensors[entry[0].names[0]].is_packed]


def requantizable(source: Checkpoint, recipe: Recipe) -> Checkpoint:
    """Presents as float32 the quantized weights that the recipe puts in another format.

    The record notes their formats, and `quantized` keeps that note.
    """
    with warnings.catch_warnings(action="ignore"):  # Quantizing repeats these warnings.
        others = _in_other_formats(source, make_plan(source.skeleton, recipe))
    if not others:
        return source
    carried = _requantized_carried(source.carried.tensors, recipe)

    def as_floats(name: str) -> LazyTensor:
        stored, param = source.tensors[name], source.skeleton.get_parameter(name)
        if not stored.is_packed:
            return dataclasses.replace(stored, expanded_from=None)
        expand = functools.partial(dequantize_parameter, source, name, dtype=torch.float32)
        floats = stored.mapped(expand, "float32")
        return dataclasses.replace(floats, shape=tuple(param.shape), nbytes=4 * param.numel())

    earlier = source.record.origin.get(_REQUANTIZED)
    formats = {*others.values(), *(source.carried.tensors[key].format for key in carried)}
    formats |= {*(map(str, earlier) if isinstance(earlier, list) else ())}
    origin = source.record.origin | {_REQUANTIZED: sorted(formats)}
    return dataclasses.replace(
        source,
        tensors=source.tensors | {name: as_floats(name) for name in others},
        record=dataclasses.replace(source.record, origin=origin),
        carried=dataclasses.replace(source.carried, tensors=source.carried.tensors | carried),
    )


def _requantized_carried(tensors: dict[str, LazyTensor], recipe: Recipe) -> dict[str, LazyTensor]:
    """Rounds the packed tensors that are only copied, such as an MTP layer's, to nearest.

    Left in their old format, they could keep the folder out of the layouts that engines read.
    """
    formats = {key: recipe.experts if ".experts." in key else recipe.linear for key in tensors}
    changed = {
        key: get_format(format)
        for key, format in formats.items()
        if format and tensors[key].is_packed and tensors[key].format != get_format(format).name
    }

    def floats(key: str, *part: slice) -> Tensor:
        return dequantize(tensors[key].read(*part))

    def read(key: str) -> QuantizedTensor:
        format, rule = changed[key].name, recipe.scale_rule
        if runs := tensors[key].runs():
            return join_runs([quantize(floats(key, run), format, rule) for run in runs])
        return quantize_with_amax(floats(key), format, rule, amax_for(key))

    # Experts that are stored one by one count as linear layers, so gate and up share a scale.
    plan = [(Weight("linear", [key.rpartition(".")[::2]]), f.name) for key, f in changed.items()]
    amax_for = shared_amax(plan, floats)
    return {
        key: LazyTensor(shape, format.name, format.nbytes(shape), functools.partial(read, key))
        for key, format in changed.items()
        for shape in [tensors[key].shape]
    }


def quantized(
    source: Checkpoint, recipe: Recipe, device: torch.device | str, requantize: bool = False
) -> Checkpoint:
    """Returns the checkpoint with the recipe's weights rounded to nearest on `device`.

    With `requantize`, weights that are quantized in another format are rounded a second time.
    """
    source = requantizable(source, recipe) if requantize else source

    def floats(name: str, *part: slice) -> Tensor:
        return checked_for_packing(
            source.skeleton, name, source.tensors[name].read(*part).to(device)
        )

    def read(name: str, format: str, *part: slice) -> QuantizedTensor:
        # Find the shared amax first, so that only one of the weights sharing it is in memory.
        if (amax := amax_for(name)) is not None:
            return quantize_with_amax(floats(name), format, recipe.scale_rule, amax)
        # No scale spans two experts, so a run of them gets the bytes that the whole stack would.
        if runs := source.tensors[name].runs(*part):
            return join_runs([quantize(floats(name, r), format, recipe.scale_rule) for r in runs])
        return quantize(floats(name, *part), format, recipe.scale_rule)

    plan, tensors = plan_for(source, recipe), dict(source.tensors)
    amax_for = shared_amax(plan, floats)
    for weight, format in plan:
        name, stored = weight.names[0], source.tensors[weight.names[0]]
        if stored.format == "float64":
            raise ValueError(
                f"{name} is float64, which would round twice; save the model as float32"
            )
        shape, record = packed_shape(source.skeleton, name), get_format(format)
        reader = functools.partial(read, name, format)
        is_sliceable = stored.is_sliceable and len(stored.shape) == 3
        tensors[name] = LazyTensor(
            shape, record.name, record.nbytes(shape), reader, is_sliceable=is_sliceable
        )
    origin = source.record.origin
    if plan:
        kept = {key: value for key, value in origin.items() if key == _REQUANTIZED}
        earlier, held = origin.get("scale_rules"), {stored.format for stored in tensors.values()}
        rules = {f: r for f, r in earlier.items() if f in held} if isinstance(earlier, dict) else {}
        origin = describe_origin(recipe, plan) | kept
        origin["scale_rules"] = rules | origin["scale_rules"]
    activation_format = recipe.activation_format or source.record.activation_format
    return dataclasses.replace(source, tensors=tensors, record=Record(origin, activation_format))


def with_experts(source: Checkpoint, own: range) -> Checkpoint:
    """Returns the checkpoint with only the experts in `own`, in every layer."""

    def narrowed(name: str, stored: LazyTensor) -> LazyTensor:
        if not is_experts(owner_of(source.skeleton, name)[0]):
            return stored
        read = functools.partial(stored.read, slice(own.start, own.stop))
        nbytes = stored.nbytes * len(own) // stored.shape[0]
        return LazyTensor((len(own), *stored.shape[1:]), stored.format, nbytes, read)

    tensors = {name: narrowed(name, stored) for name, stored in source.tensors.items()}
    return dataclasses.replace(source, tensors=tensors)


def dequantize_parameter(
    source: Checkpoint, name: str, q: QuantizedTensor, dtype: torch.dtype
) -> Tensor:
    """Dequantizes a weight into the layout of the model's own parameter."""
    return from_moe_order(dequantize(q, dtype), *owner_of(source.skeleton, name))


def dequantized(
    source: Checkpoint, before_rounding: Callable[[str], None] = lambda loss: None
) -> Checkpoint:
    """Returns the checkpoint in bfloat16, except for parameters that the model keeps wider.

    `before_rounding` is called before the first inexact cast, and may raise to prevent it.
    """
    skeleton = with_new_skeleton(source, torch.bfloat16).skeleton
    params, has_warned = skeleton.state_dict(), False

    def check_exact(name: str, values: AnyTensor, dtype: torch.dtype) -> None:
        nonlocal has_warned
        if not has_warned and not is_exact_in(values, dtype):
            loss = f"{dtype_name(dtype)} rounds some values, the first in {name}"
            before_rounding(loss)
            warnings.warn(loss, stacklevel=1)
            has_warned = True

    def expand_carried(key: str, q: QuantizedTensor) -> Tensor:
        check_exact(key, q, torch.bfloat16)
        return dequantize(q, torch.bfloat16)

    def read(name: str, *part: slice) -> Tensor:
        values = source.tensors[name].read(*part)
        dtype = parameter_dtype(skeleton, name, params[name])
        check_exact(name, values, dtype)
        if isinstance(values, Tensor):
            return values.to(dtype)
        return dequantize_parameter(source, name, values, dtype)

    tensors = {
        name: LazyTensor(
            tuple(param.shape),
            "bfloat16",
            param.nbytes,
            functools.partial(read, name),
            is_sliceable=source.tensors[name].is_sliceable,
        )
        for name, param in params.items()
        if name in source.tensors
    }
    floats = {
        key: stored.mapped(functools.partial(expand_carried, key), "bfloat16")
        for key, stored in source.carried.tensors.items()
        if stored.is_packed
    }
    carried = dataclasses.replace(source.carried, tensors=source.carried.tensors | floats)
    return dataclasses.replace(
        source, skeleton=skeleton, tensors=tensors, record=Record(), carried=carried
    )
