"""The layout of the compressed-tensors package, which transformers, vLLM and SGLang read."""

import functools
import re
import warnings
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...formats import FORMATS, get_format
from ...numerics.scales import scale_values
from ...tensor import QuantizedTensor, format_of
from ..values import are_powers_of_two, as_mxint8, repack
from .layouts import E4M3_DTYPES, E8M0_DTYPES, FLOAT_SCALE_DTYPES, Parts, to_parts


class _Scheme(NamedTuple):
    name: str
    type: str
    strategy: str
    scale_dtype: str | None


_SCHEMES = {
    "mxfp4": _Scheme("mxfp4-pack-quantized", "float", "group", "torch.uint8"),
    "mxfp6_e2m3": _Scheme("mxfp6-pack-quantized", "float", "group", "torch.uint8"),
    "mxfp8_e4m3": _Scheme("mxfp8-quantized", "float", "group", "torch.uint8"),
    "nvfp4": _Scheme("nvfp4-pack-quantized", "float", "tensor_group", "torch.float8_e4m3fn"),
    "mxint8": _Scheme("pack-quantized", "int", "group", None),
}
# The activation formats that compressed-tensors' presets allow with each weight format. Activations
# are scaled at run time, so a folder needs no calibrated scales for them.
_ACTIVATIONS = {
    "mxfp4": ("mxfp4", "mxfp8_e4m3"),
    "mxfp6_e2m3": ("mxfp8_e4m3",),
    "mxfp8_e4m3": ("mxfp8_e4m3",),
}
_INT8_STEPS = 64  # compressed-tensors' int8 code n means n, while MXINT8's means n / 64.
_INT8_OFFSET = 128  # compressed-tensors stores int8 as unsigned bytes, four to an int32.
_ORIGINAL_SCALE = "microscale.global_scale:"  # Prefixes a weight's key in shard metadata.


def can_hold(format: str, columns: int) -> bool:
    return format in _SCHEMES and columns % FORMATS[format].block == 0


def _weights_settings(name: str) -> dict[str, Any]:
    """Returns the settings that determine what the stored bytes mean."""
    format, scheme = FORMATS[name], _SCHEMES[name]
    return {
        "num_bits": format.element.bits,
        "type": scheme.type,
        "strategy": scheme.strategy,
        "group_size": format.block,
        "symmetric": True,
    }


def _activation_settings(name: str) -> dict[str, Any]:
    return _weights_settings(name) | {"dynamic": True, "scale_dtype": _SCHEMES[name].scale_dtype}


def read(parts: Parts) -> None:
    declared = _declared_formats(parts)
    for key in parts.stems("_scale"):
        if key.endswith(".weight") and (format := _read_weight(parts, key)) not in declared:
            raise ValueError(f"{key} looks like {format}, which {parts.source} does not declare")
    for key, name in parts.record.formats.items():  # Embeddings that were saved dequantized.
        if key in parts.tensors and not parts.tensors[key].is_packed:
            parts.change(key, name, functools.partial(repack, key, format=FORMATS[name]))


def _declared_formats(parts: Parts) -> set[str]:
    settings, source = parts.settings, parts.source
    for key in ("transform_config", "sparsity_config"):
        if settings.get(key):
            raise ValueError(f"{source} has a {key}, which microscale cannot apply")
    groups = settings.get("config_groups")
    if not isinstance(groups, dict) or not all(isinstance(g, dict) for g in groups.values()):
        raise ValueError(f"{source} has no config_groups in its quantization_config")
    declared = set()
    for weights in filter(None, (group.get("weights") for group in groups.values())):
        given = {"symmetric": True, **weights} if isinstance(weights, dict) else {}
        matches = [name for name in _SCHEMES if _weights_settings(name).items() <= given.items()]
        if not matches:
            told = ", ".join(f"{key} {given.get(key)}" for key in _weights_settings("mxfp4"))
            raise ValueError(
                f"{source} has weights with {told}; of compressed-tensors, microscale reads "
                "MXFP4, MXFP6, MXFP8, NVFP4, and int8 in groups of 32"
            )
        declared.add(matches[0])
    return declared


def activation_format(parts: Parts) -> str | None:
    """Returns the MX format that every group's `input_activations` asks for, or else None."""
    groups = [group for group in parts.settings["config_groups"].values() if group.get("weights")]
    asked = [group.get("input_activations") for group in groups]
    if not any(asked):
        return None
    for name in ("mxfp4", "mxfp6_e2m3", "mxfp8_e4m3"):
        wanted = _activation_settings(name).items()
        if all(isinstance(a, dict) and wanted <= ({"symmetric": True} | a).items() for a in asked):
            return name
    warnings.warn(
        f"{parts.source} has input_activations that microscale cannot follow, so activations stay "
        "exact; give an activation_format to round them",
        stacklevel=1,
    )
    return None


def _read_weight(parts: Parts, key: str) -> str:
    """Joins one weight's codes and scales, and returns the format that they imply."""
    codes_key = f"{key}_packed"
    if codes_key not in parts.tensors and key in parts.tensors:  # SGLang keeps MXFP4 under `key`.
        codes_key = key if parts.tensors[key].format == "uint8" else codes_key
    if codes_key not in parts.tensors:
        codes = parts.take(key, E4M3_DTYPES, axes=2)
        parts.put(key, "mxfp8_e4m3", codes.shape, codes, parts.take(f"{key}_scale", E8M0_DTYPES))
        return "mxfp8_e4m3"

    codes = parts.take(codes_key, ["uint8", "int32"], axes=2)
    rows, width = codes.shape
    if codes.format == "int32":
        scales = parts.take(f"{key}_scale", FLOAT_SCALE_DTYPES)
        scales = scales.mapped(lambda stored: stored.float() * _INT8_STEPS)
        lengths = parts.take(f"{key}_shape", ["int64", "int32"], axes=1)
        if lengths.count != 2 or lengths.read().tolist() != [rows, 4 * width]:
            raise ValueError(f"{key}_shape does not match {key}_packed in {parts.source}")
        codes = codes.mapped(lambda stored: stored.view(torch.uint8) ^ _INT8_OFFSET)
        parts.put(key, "int8_g32", (rows, 4 * width), codes, scales)
        if are_powers_of_two(scales.read()):
            parts.change(key, "mxint8", as_mxint8)
        return "mxint8"

    scales = parts.take(f"{key}_scale", (*E8M0_DTYPES, *E4M3_DTYPES), axes=2)
    if scales.format in E4M3_DTYPES:
        original = parts.metadata.get(_ORIGINAL_SCALE + key)
        inverse = parts.take_scalar(f"{key}_global_scale")
        global_scale = inverse.mapped(functools.partial(_global_scale, original))
        parts.put(key, "nvfp4", (rows, 2 * width), codes, scales, global_scale)
        return "nvfp4"
    format = "mxfp6_e2m3" if width == 24 * scales.shape[1] else "mxfp4"
    parts.put(key, format, (rows, width * 8 // FORMATS[format].element.bits), codes, scales)
    return format


def _global_scale(original: str | None, inverse: Tensor) -> Tensor:
    """Returns 1 / `inverse`, or the saved `original` if it agrees: inverting twice is inexact."""
    recorded = torch.tensor(float(original or "nan"), dtype=torch.float32)
    return recorded if 1 / recorded == inverse else 1 / inverse


def encode(key: str, q: QuantizedTensor) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns the tensors that store one matrix, and the metadata for their shard."""
    if q.format == "mxint8":  # bfloat16 reaches down to 2^-133, so it holds every MXINT8 scale.
        return {
            f"{key}_packed": (q.codes ^ _INT8_OFFSET).view(torch.int32),
            f"{key}_scale": (scale_values(q.scales, format_of(q)) / _INT8_STEPS).bfloat16(),
            f"{key}_shape": torch.tensor(q.shape),
        }, {}
    tensors = to_parts(key, q, "" if q.format == "mxfp8_e4m3" else "_packed", "_scale")
    if q.global_scale is None:
        return tensors, {}
    return tensors, {_ORIGINAL_SCALE + key: repr(q.global_scale.item())}


def settings(
    linear: dict[str, str], experts: dict[str, str], ignore: list[str], activations: str | None
) -> dict[str, Any]:
    """Builds the quantization_config from each module's format. In names, * is any expert."""
    activation_format = get_format(activations).name if activations else None
    groups: list[tuple[str, list[str]]] = []
    for place, (format, _) in enumerate(Counter(linear.values()).most_common()):
        named = [module for module, own in linear.items() if own == format]
        groups.append((format, named if place else ["Linear"]))
    for format in dict.fromkeys(experts.values()):
        # transformers recognizes the experts' group by "re:" and "experts" in its targets.
        patterns = [_pattern(module) for module, own in experts.items() if own == format]
        groups.append((format, patterns))

    names = {_SCHEMES[format].name for format, _ in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": names.pop() if len(names) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "ignore": [_pattern(module) if "*" in module else module for module in ignore],
        "config_groups": {
            f"group_{index}": {
                "targets": targets,
                "format": _SCHEMES[format].name,
                "weights": _weights_settings(format)
                | {"dynamic": False, "scale_dtype": _SCHEMES[format].scale_dtype},
                "input_activations": _activation_settings(activation_format)
                if activation_format and activation_format in _ACTIVATIONS.get(format, ())
                else None,
            }
            for index, (format, targets) in enumerate(groups)
        },
    }


def _pattern(module: str) -> str:
    """Returns a regex for an expert matrix. Engines look up w1 as gate_proj, so both match."""
    experts, _, matrix = module.rpartition(".*.")
    aliases = {"w1": "w1|gate_proj", "w3": "w3|up_proj", "w2": "w2|down_proj"}
    return rf"re:{re.escape(experts)}\.\d+\.({aliases.get(matrix, matrix)})$"
