"""The ways in which safetensors files hold a quantized tensor, one for each `quant_method`."""

import dataclasses
import re
import warnings
from dataclasses import dataclass

from ...checkpoint import LazyTensor
from ...record import Record
from ..files import Folder
from ..shards import Shards
from . import compressed_tensors, native, published
from .parts import Parts

_READERS = {
    "compressed-tensors": compressed_tensors.read,
    "microscale": native.read,
    "mxfp4": published.read_gpt_oss,
    "modelopt": published.read_modelopt,
    "fp8": published.read_block_fp8,
}
# Calibrated scales for activations and the key-value cache, which we keep in higher precision.
_RUN_TIME_SCALES = re.compile(r"\.(input_scale|input_global_scale|activation_scale|[kv]_scale)$")


@dataclass(frozen=True)
class Contents:
    method: str | None
    tensors: dict[str, LazyTensor]  # by the keys that an unquantized folder would have
    record: Record
    left_out: str | None = None


def check_layout(folder: Folder) -> None:
    """Refuses settings that no reader takes. It needs none of the weights."""
    if parts := _parts(folder, Shards()):
        _READERS[parts.method](dataclasses.replace(parts, record=Record()))


def read_layout(folder: Folder, shards: Shards) -> Contents:
    """Puts the parts of each quantized tensor together."""
    if not (parts := _parts(folder, shards)):
        return Contents(None, shards.tensors, Record())
    _READERS[parts.method](parts)
    record, left_out = parts.record, None
    if parts.method == "compressed-tensors" and record.activation_format is None:
        declared = compressed_tensors.activation_format(parts)
        record = dataclasses.replace(record, activation_format=declared)
        groups = parts.settings["config_groups"].values()
        if any(group.get("input_activations") for group in groups) and not declared:
            left_out = "its input_activations would be lost"
    if unused := [key for key in parts.tensors if _RUN_TIME_SCALES.search(key)]:
        warnings.warn(
            f"{len(unused)} scales for activations or the cache, such as {unused[0]}, are left "
            "out: microscale scales activations as they come, if activation_format asks for it",
            stacklevel=1,
        )
        left_out = "its scales for activations or the cache would be lost"
    for key in unused:
        del parts.tensors[key]
    return Contents(parts.method, parts.tensors, record, left_out)


def _parts(folder: Folder, shards: Shards) -> Parts | None:
    settings = folder.settings().get("quantization_config")
    beside = "hf_quant_config.json"  # where older ModelOpt releases put them
    if not settings and beside in folder.texts.contents:
        settings = {"quant_method": "modelopt", **folder.texts.json(beside)}
    if not settings:
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if not isinstance(method, str) or method not in _READERS:
        raise ValueError(
            f"{folder.name} is quantized already, by the quant_method {method!r}; microscale "
            f"reads {', '.join(_READERS)}, and unquantized models"
        )
    record = Record.from_json(settings.get("microscale"), folder.name)
    return Parts(folder.name, dict(shards.tensors), shards.notes, settings, record)
