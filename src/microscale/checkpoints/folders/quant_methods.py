"""Finds a folder's quant_method, and runs the reader of that layout."""

import dataclasses
import re
import warnings
from typing import Any

from ..checkpoint import Record
from . import compressed_tensors, fp8, layouts, mlx, modelopt, quark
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
    "fbgemm_fp8": fp8.read,
    "quark": quark.read,
    "mlx": mlx.read,
}
# Calibrated scales go unused: we scale activations at run time, and never quantize the KV cache.
_CALIBRATED_SCALES = re.compile(
    r"(\.(input_scale_ub|input_global_scale|qscale_act|([qkv]|kv)_scale|prob_output_scale)"
    r"|(\.|_proj_)(input_scale(_2)?|activation_scale)|_proj\.(output_scale|[kv]_bias))$"
)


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
    if parts.unfollowed:
        warnings.warn(
            f"{parts.source} has {parts.unfollowed}, which microscale does not follow; only "
            "an activation_format rounds activations",
            stacklevel=1,
        )
        parts.left_out = "its settings for activations would be lost"
    if unused := [key for key in parts.tensors if _CALIBRATED_SCALES.search(key)]:
        warnings.warn(
            f"{len(unused)} scales for activations or the KV cache, such as {unused[0]}, are left "
            "out: microscale scales activations as they come, if activation_format asks for it",
            stacklevel=1,
        )
        parts.left_out = "its scales for activations or the KV cache would be lost"
    for key in unused:
        del parts.tensors[key]
    return parts


def _find_settings(folder: Folder, config: dict[str, Any]) -> Any:
    """Returns the quantization settings, with a quant_method even where a tool writes none."""
    # mlx-lm may leave the quantization_config of the model that it converted, so this comes first.
    if isinstance(own := config.get("quantization"), dict) and "bits" in own:
        return own | {"quant_method": "mlx"}
    text = config.get("text_config")
    settings = config.get("quantization_config")
    settings = settings or (isinstance(text, dict) and text.get("quantization_config")) or {}
    beside = "hf_quant_config.json"  # Older ModelOpt releases put their settings in this file.
    if not settings and beside in folder.texts.contents:
        return {"quant_method": "modelopt", **folder.texts.json(beside)}
    if isinstance(settings, dict) and "quant_method" not in settings:
        for key, method in (("quant_algo", "modelopt"), ("mode", "mlx")):
            if key in settings:
                return settings | {"quant_method": method}
    return settings


def _parts(folder: Folder, shards: Shards) -> Parts:
    config = folder.settings()
    settings = _find_settings(folder, config)
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if settings and (not isinstance(method, str) or method not in _READERS):
        raise ValueError(
            f"{folder.name} is quantized already, by the quant_method {method!r}; microscale "
            f"reads {', '.join(_READERS)}, and unquantized models"
        )
    record = Record.from_json(settings.get("microscale"), folder.name)
    tensors = dict(shards.tensors)
    return Parts(folder.name, method, tensors, shards.metadata, settings, record, config)
