"""The quantization methods: nearest, search and gptq."""

import dataclasses
import functools

import torch

from ..checkpoints import Checkpoint, Stages, quantized, requantizable
from ..formats import get_format
from ..models.plan import Plan, for_method
from ..models.recipe import Recipe
from . import text as texts
from .calibration import Calibration

METHODS = ("nearest", "search", "gptq")
_DEFAULT_TOKENS = 24576


def check_method(method: str, recipe: Recipe | None, calibration: texts.Text | None) -> None:
    """Checks the arguments before a model is opened."""
    if method not in METHODS:
        raise ValueError(f"method is {method!r}, but must be one of {', '.join(METHODS)}")
    if method == "nearest":
        if calibration is not None:
            raise ValueError("calibration text is for the methods search and gptq; choose one")
        return
    if recipe is None:
        raise ValueError(f"the method {method} quantizes by a recipe; give one as well")
    if (recipe.scale_rule or "search").lower() != "search":
        raise ValueError(f"the method {method} chooses its own scales; leave out the scale_rule")
    for name in (recipe.experts, recipe.linear, recipe.embeddings, *recipe.overrides.values()):
        if name is not None and "search" not in get_format(name).rules:
            raise ValueError(f"the method {method} is for the MX formats and NVFP4, not for {name}")
    texts.check_text(calibration)


def planned(source: Checkpoint, result: Checkpoint) -> Plan:
    """Lists the weights that are packed in `result` but not in `source`, with their formats."""
    return [
        (weight, result.tensors[name].format)
        for name, weight in source.packable.items()
        if result.tensors[name].is_packed and not source.tensors[name].is_packed
    ]


def quantize_by_method(
    source: Checkpoint,
    recipe: Recipe,
    method: str,
    calibration: texts.Text | None,
    max_tokens: int | None,
    device: torch.device | str,
    stages: Stages,
    requantize: bool = False,
) -> Checkpoint:
    """Quantizes lazily. A layer is calibrated at its first read; read each tensor only once."""
    source = requantizable(source, recipe) if requantize else source
    result = quantized(source, for_method(recipe, method), device)
    if method == "nearest":
        return result
    if not (plan := planned(source, result)):
        raise ValueError(
            f"{source.name} is quantized already, as the recipe says; {method} needs the original"
        )
    origin, tensors = result.record.origin | {"method": method}, dict(result.tensors)
    if calibration is not None or method == "gptq":
        ids = texts.calibration_ids(
            source, calibration, max_tokens or _DEFAULT_TOKENS, device, stages
        )
        origin["calibration_tokens"] = ids.numel()
        layers = Calibration(source, result, plan, method == "gptq", ids, device)
        for name in layers.formats:
            read = functools.partial(layers.read, name)
            tensors[name] = dataclasses.replace(tensors[name], read=read, is_sliceable=False)
    record = dataclasses.replace(result.record, origin=origin)
    return dataclasses.replace(result, tensors=tensors, record=record)
