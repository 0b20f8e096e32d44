"""`microscale quantize`."""

import contextlib
import dataclasses
import math
import warnings
from pathlib import Path
from typing import Annotated

import typer

from . import options


def quantize(
    model: options.Model,
    output: options.Output,
    recipe: options.Recipe = None,
    method: Annotated[str, typer.Option(help="nearest, search, gptq or best.")] = "nearest",
    calibration: Annotated[
        Path | None, typer.Option(help="A text file, for search, gptq, best and budgets.")
    ] = None,
    calibration_tokens: Annotated[
        int | None, typer.Option(min=1, help="How many to calibrate on: 24576, or for best 49152.")
    ] = None,
    sampled_text: Annotated[
        bool, typer.Option(help="Whether best lets the model write half of its text.")
    ] = True,
    max_size: Annotated[
        str | None, typer.Option(help="Choose formats so that the output fits, as in 1GB.")
    ] = None,
    max_kl: Annotated[
        float | None, typer.Option(help="Choose the smallest formats that keep KL under this.")
    ] = None,
    requantize: options.Requantize = False,
    activation_format: options.ActivationFormat = None,
    device: options.Device = "cpu",
    packed: options.Packed = False,
    force: options.Force = False,
    target: options.Target = "vllm",
    revision: options.Revision = None,
    token: options.Token = None,
    cache_dir: options.CacheDir = None,
) -> None:
    """Quantize a model and save it, a tensor or a layer at a time."""
    max_bytes = None if max_size is None else options.parse_size("--max-size", max_size)
    if max_kl is not None and not 0 < max_kl < math.inf:
        raise ValueError(f"--max-kl is {max_kl}, but must be a positive number such as 0.03")
    has_budget = max_size is not None or max_kl is not None
    if recipe is None and not has_budget:
        raise ValueError("give a --recipe such as mxfp4_moe, or a budget: --max-size or --max-kl")

    if calibration_tokens and (method == "nearest" or (method == "search" and not calibration)):
        raise ValueError("--calibration-tokens is for gptq, best, and search with --calibration")
    if not sampled_text and (method != "best" or not calibration):
        raise ValueError("--no-sampled-text is for --method best with --calibration")

    from .. import checkpoints
    from ..accuracy import advice, budget, journal, methods, text
    from ..models.recipe import Recipe, to_recipe, to_toml
    from .progress import progress_stages, quiet_libraries

    checked = checkpoints.check_options(recipe, activation_format, device, None)
    text.check_text(calibration)
    method_text = None if has_budget and method == "nearest" else calibration
    methods.check_method(method, checked or Recipe(), method_text)
    place = checkpoints.check_target(output, force, packed, target)
    toml = place.recipe_path
    if has_budget and toml.exists() and not force:
        raise FileExistsError(f"{toml} exists already; move it, or replace it with --force")
    quiet_libraries()
    hub = checkpoints.HubOptions(revision, token, cache_dir)
    source = checkpoints.open_checkpoint(model, hub=hub, recipe=checked, to_gguf=place.is_gguf)
    checkpoints.refuse_lossy_overwrite(place, source, "quantizing cannot be undone")

    folder = checkpoints.journal_folder(place.path)
    with contextlib.ExitStack() as stack, progress_stages() as stages:
        journals = None
        if methods.calibrates(method, method_text):
            journals = stack.enter_context(journal.journals_in(folder))
        if checked and not has_budget:
            advice.advise(source, checked)
        checked = checked or to_recipe(budget.default_recipe(source), activation_format)
        source = checkpoints.requantizable(source, checked) if requantize else source
        if has_budget:
            sizes = checkpoints.SizeEstimator(place.is_gguf, packed)
            limits = budget.Budget(source, checked, sizes, device)
            checked, distance = limits.choose(calibration, max_bytes, max_kl, stages)
            place = dataclasses.replace(place, recipe=to_toml(checked))
        result = methods.quantize_by_method(
            source,
            checked,
            method,
            method_text,
            calibration_tokens,
            device,
            stages,
            samples_text=sampled_text,
            journals=journals,
        )
        if method == "nearest":
            advice.advise_method(checked, methods.planned(source, result))
        report = checkpoints.write(result, place, stages("Quantizing"))
    print(f"{output}: {report}")
    # A GGUF tensor's type depends on its scales, which a method may change after the choice.
    if max_bytes is not None and place.is_gguf and place.path.stat().st_size > max_bytes:
        raise ValueError(f"{output} was written, but is over --max-size; give a lower limit")
    if folder.exists():
        warnings.warn(f"{folder} holds an unfinished calibration; you may delete it", stacklevel=1)
    if not has_budget and toml.exists() and to_toml(checked) != toml.read_text("utf-8", "replace"):
        warnings.warn(f"{toml} is left from before, and may not describe this model", stacklevel=1)
    if has_budget:
        print(
            f"{toml}: the chosen recipe. Rounded to nearest, it has a KL of {distance.kl:.4f} ± "
            f"{distance.kl_standard_error:.4f} on {distance.tokens:,} other tokens"
        )
