"""Finds a folder's quant_method, and runs the reader of that layout."""

import dataclasses
import re
import warnings

from ..checkpoint import Record
from . import compressed_tensors, fp8, layouts, modelopt
from .files import Folder
from .layouts import Parts
from .shards import Shards

# The reader for each quant_method. Each stores quantized tensors in its own way.
_READERS = {
    "compressed-tensors": compressed_tensors.read,
    "microscale": layouts.read_native,
    "mxfp4": layouts.read_gpt_oss,
    "modelopt": modelopt.read,
    "fp8": fp8.read,
}
# Calibrated scales go unused: we scale activations at run time, and never quantize the KV cache.
_CALIBRATED_SCALES = re.compile(r"\.(input_scale|input_global_scale|activation_scale|[kv]_scale)$")


def check_settings(folder: Folder) -> None:
    """Dry-runs the reader on no tensors, so that unsupported settings fail before a download."""
    if method := (empty := _parts(folder, Shards())).method:
        _READERS[method](dataclasses.replace(empty, record=Record()))


def read_layout(folder: Folder, shards: Shards) -> Parts:
    """Joins the stored codes and scales of each quantized tensor, under its unquantized key."""
    parts = _parts(folder, shards)
    if parts.method is None:
        return parts
    _READERS[parts.method](parts)
    if parts.method == "compressed-tensors" and parts.record.activation_format is None:
        declared = compressed_tensors.activation_format(parts)
        parts.record = dataclasses.replace(parts.record, activation_format=declared)
        groups = parts.settings["config_groups"].values()
        if any(group.get("input_activations") for group in groups) and not declared:
            parts.left_out = "its input_activations would be lost"
    if unused := [key for key in parts.tensors if _CALIBRATED_SCALES.search(key)]:
        warnings.warn(
            f"{len(unused)} scales for activations or the cache, such as {unused[0]}, are left "
            "out: microscale scales activations as they come, if activation_format asks for it",
            stacklevel=1,
        )
        parts.left_out = "its scales for activations or the cache would be lost"
    for key in unused:
        del parts.tensors[key]
    return parts


def _parts(folder: Folder, shards: Shards) -> Parts:
    settings = folder.settings().get("quantization_config") or {}
    beside = "hf_quant_config.json"  # Older ModelOpt releases put their settings in this file.
    if not settings and beside in folder.texts.contents:
        settings = {"quant_method": "modelopt", **folder.texts.json(beside)}
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if settings and (not isinstance(method, str) or method not in _READERS):
        raise ValueError(
            f"{folder.name} is quantized already, by the quant_method {method!r}; microscale "
            f"reads {', '.join(_READERS)}, and unquantized models"
        )
    record = Record.from_json(settings.get("microscale"), folder.name)
    return Parts(folder.name, method, dict(shards.tensors), shards.metadata, settings, record)
