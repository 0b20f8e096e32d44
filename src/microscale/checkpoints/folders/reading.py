"""A folder as a Checkpoint."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..carried import Carried
from ..checkpoint import Checkpoint, LazyTensor
from ..raw_files import check_one_version
from ..skeleton import USUAL_LAYERS, build_skeleton, check_layer_count, fitted
from .assembly import Assembly
from .files import Folder
from .layouts import check_layout, read_layout
from .shards import open_shards
from .texts import ADAPTER_FILE


def open_folder(
    folder: Folder,
    dtype: torch.dtype | None,
    skeleton: Any = None,
    files: Sequence[Path] | None = None,
    before_download: Callable[[Any], None] | None = None,
) -> Checkpoint:
    """Everything that the configuration can tell is checked before any weight is downloaded.

    `skeleton` and `files` are for a caller that has built and found those already.
    `before_download` gets the skeleton, for the caller's own checks.
    """
    check_layout(folder)
    settings, shards = folder.settings(), None
    layers = settings.get("num_hidden_layers")
    if isinstance(layers, int) and layers > USUAL_LAYERS:
        shards = open_shards(folder, files)
        check_layer_count(layers, len(shards.tensors), folder.name)
    config, generation = folder.configs()
    is_own = skeleton is None
    skeleton = skeleton or build_skeleton(config, generation, folder.name, dtype)
    if before_download and folder.is_remote:
        before_download(skeleton)

    shards = shards or open_shards(folder, files)
    contents = read_layout(folder, shards)
    if contents.method == "mxfp4" and skeleton.config.model_type != "gpt_oss":
        raise ValueError(f"{folder.name} has gpt-oss's layout, but is another kind of model")
    if is_own and skeleton.dtype == torch.float64 and not _has_float64(contents.tensors):
        skeleton = build_skeleton(config, generation, folder.name, torch.float32)
    assembly = Assembly(skeleton)
    named, unused = assembly.to_model(contents.tensors, settings, folder.name)
    tensors = fitted(skeleton, named, folder.name)

    carried = Carried(unused, texts=folder.texts, files=tuple(shards.files) if unused else ())
    if type(config) is not type(skeleton.config):  # the text model of a multimodal one
        prefixes = assembly.find_prefixes(contents.tensors)
        whole = dataclasses.replace(carried, outer_config=config, prefixes=prefixes)
        carried = whole if unused else carried
    left_out = "its config.json names code of its own" if "auto_map" in settings else None
    if (folder.path / ADAPTER_FILE).is_file():
        warnings.warn(
            f"{folder.name} also holds a peft adapter, which transformers would apply and "
            "microscale does not; attach it with peft, or merge it first",
            stacklevel=1,
        )
    check_one_version(folder.opened)
    return Checkpoint(
        folder.name,
        skeleton,
        tensors,
        contents.record,
        folder.vocabulary(),
        carried,
        tuple(folder.opened),
        contents.left_out or left_out,
    )


def _has_float64(tensors: dict[str, LazyTensor]) -> bool:
    return any(stored.format == "float64" for stored in tensors.values())
