"""Reads the layout of AMD's Quark."""

import re
from collections import defaultdict
from typing import Any

from ..checkpoint import LazyTensor
from . import schemes
from .layouts import Parts, gate_first, transposed

_MX = {"qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
# The settings of each scheme's quantizers. NVFP4 has a second one, for its block scales.
_SCHEMES: dict[str, list[dict[str, Any]]] = {
    "mxfp4": [{"dtype": "fp4", **_MX}],
    "mxfp6_e2m3": [{"dtype": "fp6_e2m3", **_MX}],
    "mxfp6_e3m2": [{"dtype": "fp6_e3m2", **_MX}],
    "nvfp4": [
        {"dtype": "fp4", "qscheme": "per_group", "group_size": 16},
        {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_scale_quant": True},
    ],
    schemes.FP8_TENSOR: [{"dtype": "fp8_e4m3", "qscheme": "per_tensor"}],
    schemes.FP8_CHANNEL: [{"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0}],
    schemes.FP8_BLOCK: [{"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [128, 128]}],
}
_TOLD = ("dtype", "qscheme", "group_size", "block_size", "ch_axis", "scale_format", "symmetric")
# These algorithms leave ordinary weights. So does "rotation", unless it runs with the model.
_OFFLINE = ("smooth", "autosmoothquant", "awq", "gptq", "gptaq", "autoround", "qronos", "rotation")
_ONLINE_ROTATIONS = ("online_r1_rotation", "r3", "r4")
_GPT_OSS_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate_up_proj|down_proj)\.(weight|bias)")


def read(parts: Parts) -> None:
    _check_export(parts)
    layers = _layer_settings(parts)
    declared = {_scheme(layer["weight"], parts.source) for layer in layers if layer.get("weight")}
    if {"mxfp6_e2m3", "mxfp6_e3m2"} <= declared:
        raise ValueError(f"{parts.source} mixes the dtypes fp6_e2m3 and fp6_e3m2, which look alike")
    inputs = [stage for layer in layers for stage in _listed(layer.get("input_tensors"))]
    if any(stage.get("is_dynamic") for stage in inputs):
        parts.unfollowed = "input_tensors"
    for key in schemes.weight_keys(parts):
        schemes.put_weight(parts, key, declared)
    if parts.model_type == "gpt_oss":
        _stack_gpt_oss(parts)


def _listed(value: Any) -> list[dict[str, Any]]:
    """Returns a setting that holds no dictionary, one, or several, as a list of dictionaries."""
    values = value if isinstance(value, list) else [value]
    return [own if isinstance(own, dict) else {} for own in values if own]


def _check_export(parts: Parts) -> None:
    for export in _listed(parts.settings.get("export")):
        if (format := export.get("weight_format", "real_quantized")) != "real_quantized":
            raise ValueError(
                f"{parts.source} has Quark's weight_format {format!r}; export it as real_quantized"
            )
    for algorithm in _listed(parts.settings.get("algo_config")):
        online = [key for key in _ONLINE_ROTATIONS if algorithm.get(key)]
        if online or algorithm.get("name") not in _OFFLINE:
            told = " with ".join([repr(algorithm.get("name")), *online])
            raise ValueError(
                f"{parts.source} has {told} in its algo_config, which microscale cannot apply"
            )


def _layer_settings(parts: Parts) -> list[dict[str, Any]]:
    layers = _listed(parts.settings.get("global_quant_config"))
    for key in ("layer_quant_config", "layer_type_quant_config"):
        layers += [
            own for by in _listed(parts.settings.get(key)) for own in _listed([*by.values()])
        ]
    if not layers:
        raise ValueError(f"{parts.source} has no global_quant_config in its quantization_config")
    if any(layer.get("bias") for layer in layers):
        raise ValueError(f"{parts.source} quantizes each bias, which microscale cannot read")
    return layers


def _scheme(weight: Any, source: str) -> str:
    stages = _listed(weight)
    # Groups must lie along the input features, and FP8 must have no zero point.
    is_usual = all(
        stage.get("ch_axis", -1) in (-1, 1)
        if stage.get("qscheme") == "per_group"
        else stage.get("symmetric") is not False
        for stage in stages
    )
    for name, wanted in _SCHEMES.items():
        pairs = zip(wanted, stages, strict=True)
        if (
            is_usual
            and len(wanted) == len(stages)
            and all(w.items() <= s.items() for w, s in pairs)
        ):
            return name
    told = " and then ".join(
        ", ".join(f"{key} {stage[key]}" for key in _TOLD if stage.get(key) is not None)
        for stage in stages
    )
    raise ValueError(
        f"{source} has weights with {told}; of Quark, microscale reads MXFP4, MXFP6, NVFP4, and "
        "FP8 E4M3 by tensor, channel or block"
    )


def _stack_gpt_oss(parts: Parts) -> None:
    """Stacks gpt-oss's experts, of which Quark makes linear layers with interleaved rows."""
    stacks: dict[str, dict[int, LazyTensor]] = defaultdict(dict)
    for match in filter(None, map(_GPT_OSS_EXPERT.fullmatch, list(parts.tensors))):
        experts, index, matrix, attribute = match.groups()
        key = f"{experts}.{matrix}{'_bias' if attribute == 'bias' else ''}"
        stacks[key][int(index)] = parts.tensors.pop(match[0])
    for key, found in stacks.items():
        if missing := set(range(len(found))) - found.keys():
            raise ValueError(f"{parts.source} lacks expert {min(missing)} of {key}")
        stack = schemes.stack_of(key, [found[index] for index in sorted(found)], parts.source)
        is_float_matrix = not stack.is_packed and len(stack.shape) == 3
        parts.tensors[key] = transposed(stack) if is_float_matrix else stack
        if stack.is_packed and key.endswith("gate_up_proj"):
            gate_first(parts, key)
