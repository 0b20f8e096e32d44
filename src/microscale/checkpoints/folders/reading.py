"""A folder as a Checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..checkpoint import Checkpoint
from ..skeleton import build_skeleton, check_layer_count, fitted
from .assembly import Assembly
from .files import Folder
from .layouts import read_layout
from .shards import open_shards


def open_folder(
    folder: Folder,
    dtype: torch.dtype | None,
    skeleton: Any = None,
    files: Sequence[Path] | None = None,
) -> Checkpoint:
    """`skeleton` and `files` are for a caller that has built and found those already."""
    shards = open_shards(folder, files)
    contents = read_layout(folder, shards)
    if skeleton is None:
        layers = folder.settings().get("num_hidden_layers")
        check_layer_count(layers, len(shards.tensors), folder.name)
        skeleton = build_skeleton(*folder.configs(), folder.name, dtype)
    if contents.method == "mxfp4" and skeleton.config.model_type != "gpt_oss":
        raise ValueError(f"{folder.name} has gpt-oss's layout, but is another kind of model")
    named = Assembly(skeleton).to_model(contents.tensors, folder.name)
    tensors = fitted(skeleton, named, folder.name)
    return Checkpoint(folder.name, skeleton, tensors, contents.record, folder.vocabulary())
