"""Reads the layout of NVIDIA's ModelOpt."""

from typing import Any, NamedTuple

from . import schemes
from .layouts import Parts, gate_first, transposed


class _Algorithm(NamedTuple):
    scheme: str
    group_size: int | None = None
    # Static activation scales are tensors of their own, which get a warning when they are dropped.
    has_dynamic_activations: bool = False


_ALGORITHMS = {
    "NVFP4": _Algorithm("nvfp4", 16),
    "W4A16_NVFP4": _Algorithm("nvfp4", 16),
    "W4A8_NVFP4_FP8": _Algorithm("nvfp4", 16),
    "MXFP4": _Algorithm("mxfp4", 32, True),
    "W4A16_MXFP4": _Algorithm("mxfp4", 32),
    "W4A8_MXFP4_FP8": _Algorithm("mxfp4", 32),
    "MXFP8": _Algorithm("mxfp8_e4m3", 32, True),
    "FP8": _Algorithm(schemes.FP8_TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": _Algorithm(schemes.FP8_CHANNEL, None, True),
    "FP8_PB_WO": _Algorithm(schemes.FP8_BLOCK, 128),
}
# ModelOpt stores other models' experts one by one. These stay stacked, as [E, K, N].
_STACKED_TYPES = ("gpt_oss", "llama4", "llama4_text")


def read(parts: Parts) -> None:
    algorithms = _declared(parts)
    declared = {algorithm.scheme for algorithm in algorithms}
    if any(algorithm.has_dynamic_activations for algorithm in algorithms):
        parts.unfollowed = "a quant_algo that rounds activations"
    for key in schemes.weight_keys(parts):
        schemes.put_weight(parts, key, declared)
    for key in parts.stems("_weight_scale"):
        _read_stack(parts, key, declared)


def _declared(parts: Parts) -> set[_Algorithm]:
    settings = parts.settings.get("quantization", parts.settings)
    if not isinstance(settings, dict) or settings.get("quant_algo") != "MIXED_PRECISION":
        return {_algorithm(settings, parts.source, "")}
    layers = settings.get("quantized_layers")
    if not isinstance(layers, dict) or not layers:
        raise ValueError(f"{parts.source} has ModelOpt's MIXED_PRECISION, but no quantized_layers")
    return {_algorithm(own, parts.source, f" in {layer}") for layer, own in layers.items()}


def _algorithm(settings: Any, source: str, where: str) -> _Algorithm:
    name = settings.get("quant_algo") if isinstance(settings, dict) else None
    algorithm = _ALGORITHMS.get(str(name).upper())
    if algorithm is None:
        raise ValueError(
            f"{source} has ModelOpt's quant_algo {name!r}{where}; microscale reads "
            f"{', '.join(_ALGORITHMS)}, and MIXED_PRECISION of these"
        )
    for key in ("pre_quant_scale", "has_zero_point"):
        if settings.get(key):
            raise ValueError(f"{source} sets {key}{where}, which microscale cannot apply")
    size = settings.get("group_size")
    if size and algorithm.group_size not in (None, size):
        raise ValueError(
            f"{source} has {name} with group_size {size}{where}; microscale reads it with "
            f"{algorithm.group_size}"
        )
    return algorithm


def _read_stack(parts: Parts, key: str, declared: set[str]) -> None:
    """Reads stacked experts. A scale is one value for the stack, or has the experts' axis."""
    if parts.model_type not in _STACKED_TYPES:
        raise ValueError(
            f"{parts.source} has the quantized stack {key}; microscale knows the order of "
            f"ModelOpt's stacks only in {', '.join(_STACKED_TYPES)}"
        )
    codes = parts.take(key, ["uint8", "float8_e4m3fn"], axes=3)
    stored = {"": codes, "_scale": parts.tensors.pop(f"{key}_weight_scale")}
    if f"{key}_weight_scale_2" in parts.tensors:
        stored["_scale_2"] = parts.tensors.pop(f"{key}_weight_scale_2")
    count, experts = codes.shape[0], []
    for index in range(count):
        own = f"{key}.{index}"
        for suffix, part in stored.items():
            part = transposed(part) if len(part.shape) == 3 else part
            is_stacked = part.shape[:1] == (count,)
            parts.tensors[own + suffix] = schemes.expert_of(part, index) if is_stacked else part
        schemes.put_weight(parts, own, declared)
        experts.append(parts.tensors.pop(own))
    parts.tensors[key] = schemes.stack_of(key, experts, parts.source)
    if parts.model_type == "gpt_oss" and key.endswith("gate_up_proj"):
        gate_first(parts, key)
