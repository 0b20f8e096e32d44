"""The quantization methods: nearest, search, gptq and best."""

import dataclasses
import functools
from pathlib import Path

import torch

from ..checkpoints import Checkpoint, Stages, quantized, requantizable
from ..formats import get_format
from ..models.plan import Plan, for_method
from ..models.recipe import Recipe
from . import text as texts
from .calibration import Calibration
from .calibration_text import calibration_ids, mixed_ids, short_batches, warn_if_short
from .journal import Journal, journal_for
from .passes import batches_of
from .sampled_text import chat_template

METHODS = ("nearest", "search", "gptq", "best")
_DEFAULT_TOKENS = {"search": 24576, "gptq": 24576, "best": 49152}


def calibrates(method: str, calibration: texts.Text | None) -> bool:
    """Whether the method runs the model on some text."""
    return method in ("gptq", "best") or calibration is not None


def check_method(method: str, recipe: Recipe | None, calibration: texts.Text | None) -> None:
    """Checks the arguments before a model is opened."""
    if method not in METHODS:
        raise ValueError(f"method is {method!r}, but must be one of {', '.join(METHODS)}")
    if method == "nearest":
        if calibration is not None:
            raise ValueError(
                "calibration text is for the methods search, gptq and best; choose one"
            )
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
    *,
    samples_text: bool = True,
    journals: Path | None = None,
) -> Checkpoint:
    """Quantizes lazily. A layer is calibrated at its first read; read each tensor only once.

    Without `samples_text`, the method "best" uses only the given text. With a folder of `journals`,
    a calibration keeps its finished steps there, and takes up those of an earlier, equal one.
    """
    source = requantizable(source, recipe) if requantize else source
    result = quantized(source, for_method(recipe, method), device)
    if method == "nearest":
        return result
    if not (plan := planned(source, result)):
        raise ValueError(
            f"{source.name} is quantized already, as the recipe says; {method} needs the original"
        )
    origin, tensors = result.record.origin | {"method": method}, dict(result.tensors)
    if calibrates(method, calibration):
        tokens = max_tokens or _DEFAULT_TOKENS[method]
        is_mixed = method == "best" and samples_text
        if journals is None:
            journal = Journal()
        else:
            given = () if calibration is None else texts.windows(source, calibration, tokens)
            template = chat_template(source) if is_mixed or calibration is None else None
            rounding = result.record.activation_format
            settings = (recipe, rounding, method, tokens, is_mixed, template)
            journal = journal_for(journals, source, *settings, [ids.tolist() for ids in given])
        if (ids := journal.read("text").get("")) is None:
            choose = mixed_ids if is_mixed else calibration_ids
            ids = choose(source, calibration, tokens, device, stages)
            journal.write("text", {"": ids})
        warn_if_short(ids, tokens)
        origin["calibration_tokens"] = ids.numel()
        batches = batches_of(ids) + (short_batches(source, ids) if method == "best" else [])
        layers = Calibration(source, result, plan, method, batches, device, journal, stages)
        for name in layers.formats:
            read = functools.partial(layers.read, name)
            tensors[name] = dataclasses.replace(tensors[name], read=read, is_sliceable=False)
    record = dataclasses.replace(result.record, origin=origin)
    return dataclasses.replace(result, tensors=tensors, record=record)
