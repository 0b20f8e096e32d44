"""compare: how far quantized models are from the original, on their real kernels."""

import dataclasses
import os
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints import (
    Checkpoint,
    HubOptions,
    Stages,
    check_options,
    checkpoint_of,
    is_gguf_file,
    layers_to_offload,
    means_exact,
    no_stages,
    offloads_experts,
    open_checkpoint,
    quantized,
    without_activation_format,
)
from ..models.engine.options import check_cache_options
from ..models.engine.requests import Request
from ..models.engine.scheduler import Engine
from ..models.modules import PackedWeight
from ..models.recipe import Recipe, RecipeLike, is_recipe_name, to_recipe
from ..models.towers import in_tower, tower_names
from . import text as texts
from .layerwise import load_float32, without_towers
from .reference import Distance, Reference
from .sampled_text import sample_ids
from .weight_errors import weight_sqnr

_SAMPLED_TOKENS = 4096
_TIMED_TOKENS = 24


@dataclasses.dataclass(frozen=True)
class Comparison(Distance):
    """One candidate's size, speed and distance from the original."""

    name: str
    bytes: int  # of the text model alone
    bits_per_weight: float
    tokens_per_second: float | None  # the decode speed for one sequence
    layer_sqnr: dict[str, float] | None  # in dB, for each weight that differs from the original's
    tower_bytes: int = 0  # of the vision and audio towers, which `bytes` leaves out
    is_expanded: bool = False  # whether it ran as floats, for want of kernels for its stored types


ModelLike = str | os.PathLike[str] | nn.Module
Candidate = RecipeLike | nn.Module


def compare(
    model: ModelLike,
    candidates: Sequence[Candidate],
    text: texts.Text | None = None,
    *,
    max_tokens: int | None = None,
    layers: bool = False,
    device: torch.device | str = "cpu",
    activation_format: str | None = None,
    kv_cache_format: str | None = None,
    requantize: bool = False,
    tokenizer: Any = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> list[Comparison]:
    """Measures each candidate against the original, in windows of 512 tokens.

    Args:
        model: The original: what `load` takes, or a model in memory.
        candidates: Recipes, saved models, or models in memory.
        text: The text itself, a Path to it, or token ids. None samples text from the original.
        max_tokens: Uses only the start of the text.
        layers: Also gives each weight's SQNR.
        device: Where the work is done.
        activation_format: Overrides each quantized candidate's own; "none" keeps them exact.
        kv_cache_format: "mxint8" or "mxfp8" runs each candidate with that KV cache.
        requantize: Lets a recipe round a second time the weights of a quantized original.
        tokenizer: Encodes the text, if the original is in memory and its folder has none.
        revision, token, cache_dir: For the Hub, as in `load`. The revision is the original's.
    """
    hub = HubOptions(revision, token, cache_dir)
    settings = (text, max_tokens, layers, device, activation_format, requantize, hub)
    return run_comparison(model, candidates, *settings, tokenizer, kv_cache_format=kv_cache_format)


def run_comparison(
    model: ModelLike,
    candidates: Sequence[Candidate],
    text: texts.Text | None,
    max_tokens: int | None,
    layers: bool,
    device: torch.device | str,
    activation_format: str | None,
    requantize: bool,
    hub: HubOptions,
    tokenizer: Any = None,
    stage: Stages = no_stages,
    kv_cache_format: str | None = None,
    experts_device: str | None = None,
) -> list[Comparison]:
    if isinstance(candidates, str | os.PathLike | Recipe | nn.Module):
        candidates = [candidates]
    is_exact = means_exact(activation_format)
    activation_format = None if is_exact else activation_format
    check_options(None, activation_format, device, None)
    # With experts on the host, only a candidate's other layers go to the device.
    offloads, devices = offloads_experts(device, experts_device), (device, experts_device)
    device = "cpu" if offloads else device
    cache = check_cache_options(kv_cache_format)
    texts.check_text(text, max_tokens)
    recipes = [as_recipe(candidate) for candidate in candidates]
    if requantize and not any(recipes):
        raise ValueError("requantizing needs a recipe to name the new formats; give one as well")
    source = _open(model, hub, tokenizer)
    sources = [
        quantized(source, recipe, device, requantize) if recipe else _saved(candidate, source, hub)
        for candidate, recipe in zip(candidates, recipes, strict=True)
    ]
    if is_exact:
        sources = [without_activation_format(checkpoint) for checkpoint in sources]
    for checkpoint in sources if offloads else ():
        layers_to_offload(checkpoint)
    if text is None:
        warnings.warn("no text is given, so it is sampled from the original model", stacklevel=3)
        tokens = max_tokens or _SAMPLED_TOKENS
        windows = iter(sample_ids(source, tokens, device, stage("Sampling text")))
        count = max(tokens // texts.window_length(source), 1)
    else:
        count = sum(1 for _ in texts.windows(source, text, max_tokens))
        windows = texts.windows(source, text, max_tokens)

    with Reference(source, windows, count, device, stage("The original")) as reference:
        settings = (reference, source if layers else None, activation_format, cache, devices, stage)
        return [
            _measure(_name(candidate), checkpoint, *settings)
            for candidate, checkpoint in zip(candidates, sources, strict=True)
        ]


def _open(model: ModelLike, hub: HubOptions, tokenizer: Any = None) -> Checkpoint:
    if isinstance(model, nn.Module):
        return checkpoint_of(model, tokenizer)
    return open_checkpoint(model, hub=hub)


def as_recipe(candidate: Candidate) -> Recipe | None:
    """Returns the candidate's recipe, or None for a model. A folder named mxfp4 needs "./"."""
    if isinstance(candidate, nn.Module):
        return None
    if isinstance(candidate, Recipe) or (isinstance(candidate, str) and is_recipe_name(candidate)):
        return to_recipe(candidate)
    path = Path(candidate).expanduser()
    is_hub_name = not path.exists() and len(path.parts) == 2 and path.suffix != ".toml"
    return None if path.is_dir() or is_gguf_file(path) or is_hub_name else to_recipe(candidate)


def _name(candidate: Candidate) -> str:
    if isinstance(candidate, Recipe):
        settings = dataclasses.asdict(candidate)
        return ", ".join(f"{key}={value}" for key, value in settings.items() if value)
    return type(candidate).__name__ if isinstance(candidate, nn.Module) else os.fspath(candidate)


def _saved(candidate: Any, source: Checkpoint, hub: HubOptions) -> Checkpoint:
    other = _open(candidate, dataclasses.replace(hub, revision=None))
    sizes = [c.skeleton.config.get_text_config().vocab_size for c in (source, other)]
    differs = sizes[0] != sizes[1]
    if not differs and source.vocabulary and other.vocabulary:
        differs = source.tokenizer().get_vocab() != other.tokenizer().get_vocab()
    if differs:
        raise ValueError(
            f"{other.name} and {source.name} have different tokenizers, so their predictions "
            "cannot be compared; give the model that it was made from"
        )
    return other


def _measure(
    name: str,
    checkpoint: Checkpoint,
    reference: Reference,
    source: Checkpoint | None,
    activation_format: str | None,
    cache: str | None,
    devices: tuple[torch.device | str, str | None],
    stage: Stages,
) -> Comparison:
    """Loads one candidate and measures it. Given the `source`, also measures each weight."""
    text = without_towers(checkpoint)
    is_packed = any(stored.is_packed for stored in text.tensors.values())
    is_expanded = any(stored.expanded_from for stored in text.tensors.values())
    loaded = load_float32(checkpoint, activation_format if is_packed else None, *devices)
    # Expanded weights show neither the size nor the speed that their own engine would give them.
    nbytes = _stored_bytes(text) if is_expanded else _bytes_in_memory(text, loaded)
    return Comparison(
        **dataclasses.asdict(reference.measure(loaded, stage(name), cache)),
        name=name,
        bytes=nbytes,
        bits_per_weight=8 * nbytes / sum(stored.count for stored in text.tensors.values()),
        tokens_per_second=None
        if is_expanded
        else _decoding_speed(loaded, reference.last_ids, cache),
        layer_sqnr=None if source is None else weight_sqnr(source, text, loaded),
        tower_bytes=_stored_bytes(checkpoint) - _stored_bytes(text),
        is_expanded=is_expanded,
    )


def _stored_bytes(checkpoint: Checkpoint) -> int:
    return sum(stored.nbytes for stored in checkpoint.tensors.values())


def _bytes_in_memory(checkpoint: Checkpoint, loaded: nn.Module) -> int:
    """Returns the text model's size, with unpacked weights in the checkpoint's own dtype."""
    packed = sum(m.tensor.nbytes for m in loaded.modules() if isinstance(m, PackedWeight))
    towers = tower_names(loaded)
    floats = sum(p.numel() for name, p in loaded.named_parameters() if not in_tower(name, towers))
    return packed + floats * checkpoint.skeleton.config.dtype.itemsize


def _decoding_speed(model: Any, ids: Tensor, cache: str | None) -> float | None:
    tokens = Engine(model, kv_cache_format=cache).stream([Request(ids[:8].tolist(), _TIMED_TOKENS)])
    times = torch.tensor([time.perf_counter() for _ in tokens], dtype=torch.float64)
    return 1 / float(times.diff().median()) if len(times) > 1 else None
