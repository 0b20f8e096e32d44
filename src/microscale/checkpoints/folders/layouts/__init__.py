"""The ways in which safetensors files hold a quantized tensor, one for each `quant_method`."""

import re
import warnings
from dataclasses import dataclass
from typing import Any

from ...checkpoint import Stored
from ...record import Record
from ..files import Folder, read_json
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
    tensors: dict[str, Stored]  # by the keys that an unquantized folder would have
    record: Record


def read_layout(folder: Folder, shards: Shards) -> Contents:
    """Puts the parts of each quantized tensor together."""
    settings = _find_settings(folder)
    if not settings:
        return Contents(None, shards.tensors, Record())
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if not isinstance(method, str) or method not in _READERS:
        raise ValueError(
            f"{folder.name} is quantized already, by the quant_method {method!r}; microscale "
            f"reads {', '.join(_READERS)}, and unquantized models"
        )
    record = Record.from_json(settings.get("microscale"), folder.name)
    parts = Parts(folder.name, dict(shards.tensors), shards.notes, settings, record)
    _READERS[method](parts)
    if unused := [key for key in parts.tensors if _RUN_TIME_SCALES.search(key)]:
        warnings.warn(
            f"{len(unused)} scales for activations or the cache, such as {unused[0]}, are left "
            "out: microscale scales activations as they come, if activation_format asks for it",
            stacklevel=1,
        )
    dropped = set(unused)
    return Contents(method, {k: v for k, v in parts.tensors.items() if k not in dropped}, record)


def _find_settings(folder: Folder) -> Any:
    settings = folder.settings().get("quantization_config")
    beside = folder.path / "hf_quant_config.json"  # where older ModelOpt releases put them
    if not settings and beside.is_file():
        return {"quant_method": "modelopt", **read_json(beside)}
    return settings
