"""The layout of the compressed-tensors package, which transformers, vLLM and SGLang read."""

import dataclasses
import functools
import re
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...formats import FORMATS, get_format
from ...numerics.scales import scale_values
from ...tensor import QuantizedTensor, format_of
from ..checkpoint import LazyTensor
from ..values import are_powers_of_two, as_mxint8, is_exact_in, repack
from . import schemes
from .layouts import FLOAT_SCALE_DTYPES, Parts, to_parts


class _Scheme(NamedTuple):
    name: str
    type: str
    strategy: str
    scale_dtype: str | None = None


_SCHEMES = {
    "mxfp4": _Scheme("mxfp4-pack-quantized", "float", "group", "torch.uint8"),
    "mxfp6_e2m3": _Scheme("mxfp6-pack-quantized", "float", "group", "torch.uint8"),
    "mxfp8_e4m3": _Scheme("mxfp8-quantized", "float", "group", "torch.uint8"),
    "nvfp4": _Scheme("nvfp4-pack-quantized", "float", "tensor_group", "torch.float8_e4m3fn"),
    "mxint8": _Scheme("pack-quantized", "int", "group"),
    "int4_g32": _Scheme("pack-quantized", "int", "group"),
    "fp8_b128": _Scheme("float-quantized", "float", "block"),
    "fp8_g128": _Scheme("float-quantized", "float", "group"),
}
# The activation formats that compressed-tensors' presets allow with each weight format. Activations
# are scaled at run time, so a folder needs no calibrated scales for them.
_ACTIVATIONS = {
    "mxfp4": ("mxfp4", "mxfp8_e4m3"),
    "mxfp6_e2m3": ("mxfp8_e4m3",),
    "mxfp8_e4m3": ("mxfp8_e4m3",),
    "fp8_b128": ("fp8_g128",),
}
# compressed-tensors stores the integer n as the unsigned n + 2^(bits - 1). Flipping each top bit
# gives two's complement. Our elements are n / 2^(bits - 2), so our scales are that much larger.
_TOP_BITS = {4: 0x88, 8: 0x80}
_ORIGINAL_SCALE = "microscale.global_scale:"  # Prefixes a weight's key in shard metadata.
_TOLD = ("num_bits", "type", "strategy", "group_size", "block_structure", "symmetric")


class _Integers(NamedTuple):
    bits: int
    strategy: str
    group_size: int | None

    def scale_shapes(self, rows: int, columns: int) -> list[tuple[int, ...]]:
        if self.group_size:
            return [(rows, -(-columns // self.group_size))]
        return [(rows, 1)] if self.strategy == "channel" else [(), (1,)]


def can_hold(format: str, columns: int) -> bool:
    # No engine runs FP8 weights in groups, so they are read but not written.
    return format in _SCHEMES.keys() - {"fp8_g128"} and columns % FORMATS[format].block == 0


def _weights_settings(name: str) -> dict[str, Any]:
    """Returns the settings that determine what the stored bytes mean."""
    format, scheme = FORMATS[name], _SCHEMES[name]
    block = {"block_structure": [format.block_rows, format.block]}
    return {
        "num_bits": format.element.bits,
        "type": scheme.type,
        "strategy": scheme.strategy,
        **(block if scheme.strategy == "block" else {"group_size": format.block}),
        "symmetric": True,
    }


def _activation_settings(name: str) -> dict[str, Any]:
    return _weights_settings(name) | {"dynamic": True, "scale_dtype": _SCHEMES[name].scale_dtype}


_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_FLOAT_SCHEMES = {
    **{n: _weights_settings(n) for n in ("mxfp4", "mxfp6_e2m3", "mxfp8_e4m3", "nvfp4", "fp8_g128")},
    schemes.FP8_BLOCK: _weights_settings("fp8_b128"),
    schemes.FP8_CHANNEL: _FP8 | {"strategy": "channel"},
    schemes.FP8_TENSOR: _FP8 | {"strategy": "tensor"},
}


def read(parts: Parts) -> None:
    groups = _weight_groups(parts)
    declared = {_declared_scheme(group["weights"], parts.source) for group in groups}
    floats = {scheme for scheme in declared if isinstance(scheme, str)}
    integers = {scheme for scheme in declared if isinstance(scheme, _Integers)}
    for key in schemes.weight_keys(parts):
        # FP8 and unpacked int8 stay under the weight's key, and so does MXFP4 for SGLang.
        is_plain = f"{key}_packed" not in parts.tensors and key in parts.tensors
        codes_key = key if is_plain else f"{key}_packed"
        if codes_key in parts.tensors and parts.tensors[codes_key].format in ("int32", "int8"):
            _read_integers(parts, key, codes_key, integers)
        else:
            _read_floats(parts, key, codes_key, floats)
    for key, name in parts.record.formats.items():  # Embeddings that were saved dequantized.
        if key in parts.tensors and not parts.tensors[key].is_packed:
            parts.change(key, name, functools.partial(repack, key, format=FORMATS[name]))
    if parts.record.activation_format is None:
        _follow_activations(parts, groups)


def _weight_groups(parts: Parts) -> list[dict[str, Any]]:
    settings, source = parts.settings, parts.source
    for key in ("transform_config", "sparsity_config"):
        if settings.get(key):
            raise ValueError(f"{source} has a {key}, which microscale cannot apply")
    groups = settings.get("config_groups")
    if not isinstance(groups, dict) or not all(isinstance(g, dict) for g in groups.values()):
        raise ValueError(f"{source} has no config_groups in its quantization_config")
    return [group for group in groups.values() if group.get("weights")]


def _declared_scheme(weights: Any, source: str) -> str | _Integers:
    given = {"symmetric": True, **weights} if isinstance(weights, dict) else {}
    # "weight" and "static" reorder columns only while calibrating. The others store a g_idx.
    if given.get("actorder") not in (None, False, "weight", "static"):
        raise ValueError(
            f"{source} has weights with actorder {given['actorder']!r}, whose g_idx scatters each "
            "group over the row; microscale reads consecutive groups"
        )
    for name, wanted in _FLOAT_SCHEMES.items():
        if wanted.items() <= given.items():
            return name
    bits, strategy, size = (given.get(key) for key in ("num_bits", "strategy", "group_size"))
    if given.get("type") == "int" and given["symmetric"] is True and bits in (4, 8):
        if strategy in ("channel", "tensor"):
            return _Integers(bits, strategy, None)
        if strategy == "group" and isinstance(size, int) and size > 0 and size % 32 == 0:
            return _Integers(bits, strategy, size)
    told = ", ".join(f"{key} {given[key]}" for key in _TOLD if given.get(key) is not None)
    raise ValueError(
        f"{source} has weights with {told or 'no settings'}; of compressed-tensors, microscale "
        "reads MXFP4, MXFP6, MXFP8, NVFP4, FP8 by tensor, channel or blocks of 128 by 128, and "
        "symmetric int4 and int8 by channel or in groups that are multiples of 32"
    )


def _follow_activations(parts: Parts, groups: list[dict[str, Any]]) -> None:
    """Adopts the MX format that every group's `input_activations` asks for, if there is one."""
    if "microscale" in parts.settings:  # We write FP8 inputs for vLLM, even if none were asked for.
        groups = [group for group in groups if group["weights"].get("strategy") != "block"]
    asked = [group.get("input_activations") for group in groups]
    if not any(asked):
        return
    for name in ("mxfp4", "mxfp6_e2m3", "mxfp8_e4m3"):
        wanted = _activation_settings(name).items()
        if all(isinstance(a, dict) and wanted <= ({"symmetric": True} | a).items() for a in asked):
            parts.record = dataclasses.replace(parts.record, activation_format=name)
            return
    parts.unfollowed = "input_activations"


def _read_floats(parts: Parts, key: str, codes_key: str, declared: set[str]) -> None:
    scheme, global_scale = schemes.find_scheme(parts, key, codes_key, declared), None
    if scheme == "nvfp4":
        original = parts.metadata.get(_ORIGINAL_SCALE + key)
        inverse = parts.take_scalar(f"{key}_global_scale")
        global_scale = inverse.mapped(functools.partial(_global_scale, original))
    schemes.put_scheme(parts, key, codes_key, scheme, global_scale)


def _read_integers(parts: Parts, key: str, codes_key: str, declared: set[_Integers]) -> None:
    """Joins int4 or int8 codes and their scales. A wider group's scale is repeated for each 32."""
    codes = parts.take(codes_key, ["int8" if codes_key == key else "int32"], axes=2)
    scales = parts.take(f"{key}_scale", FLOAT_SCALE_DTYPES)
    (rows, columns), widths = codes.shape, [8]
    if codes.format == "int32":
        lengths = parts.take(f"{key}_shape", ["int64", "int32"], axes=1)
        rows, columns = lengths.read().tolist() if lengths.count == 2 else (-1, 0)
        widths = [bits for bits in (4, 8) if codes.shape == (rows, -(-columns * bits // 32))]
        if not widths:
            raise ValueError(f"{key}_shape does not match {key}_packed in {parts.source}")
    fitting = [s for s in declared if scales.shape in s.scale_shapes(rows, columns)]
    fitting = [scheme for scheme in fitting if scheme.bits in widths]
    # Groups of two sizes can give a row the same number of scales, if its last group is short.
    if len({(s.bits, min(s.group_size or columns, columns)) for s in fitting}) != 1:
        raise ValueError(
            f"{key} looks like int{widths[0]} of shape {[rows, columns]} with scales "
            f"{list(scales.shape)}, which {parts.source} does not declare"
        )
    bits, strategy, size = fitting[0]
    if size != 32:
        parts.types[key] = f"int{bits} " + (f"in groups of {size}" if size else f"by {strategy}")
    flipped, nbytes = _TOP_BITS[bits] * (codes.format == "int32"), columns * bits // 8
    codes = codes.mapped(lambda stored: stored.view(torch.uint8)[:, :nbytes] ^ flipped)
    repeated = _for_each_32(scales, (rows, -(-columns // 32)), size, 2 ** (bits - 2))
    parts.put(key, f"int{bits}_g32", (rows, columns), codes, repeated)
    # Only groups of 32 can be MXINT8. One expert's wider scales may be powers of two by chance.
    if (bits, size) == (8, 32) and are_powers_of_two(scales.read().float() * 2 ** (bits - 2)):
        parts.change(key, "mxint8", as_mxint8)


def _for_each_32(
    scales: LazyTensor, shape: tuple[int, int], group_size: int | None, factor: int
) -> LazyTensor:
    def repeat(stored: Tensor) -> Tensor:
        repeats = group_size // 32 if group_size else shape[1]
        values = (torch.atleast_2d(stored).float() * factor).repeat_interleave(repeats, 1)
        return values[:, : shape[1]].expand(shape).contiguous()

    return dataclasses.replace(scales.mapped(repeat), shape=shape)


def _global_scale(original: str | None, inverse: Tensor) -> Tensor:
    """Returns 1 / `inverse`, or the saved `original` if it agrees: inverting twice is inexact."""
    recorded = torch.tensor(float(original or "nan"), dtype=torch.float32)
    return recorded if 1 / recorded == inverse else 1 / inverse


def encode(
    key: str, q: QuantizedTensor, dtype: torch.dtype
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns the tensors that store one matrix of a `dtype` model, and their shard's metadata."""
    element = format_of(q).element
    if element.is_integer:
        scales = scale_values(q.scales, format_of(q)) / 2 ** (element.bits - 2)
        # bfloat16 reaches down to 2^-133, so it holds every MXINT8 scale.
        dtype = torch.bfloat16 if q.format == "mxint8" else dtype
        return {
            f"{key}_packed": (q.codes ^ _TOP_BITS[element.bits]).view(torch.int32),
            f"{key}_scale": scales.to(dtype) if is_exact_in(scales, dtype) else scales,
            f"{key}_shape": torch.tensor(q.shape),
        }, {}
    tensors = to_parts(key, q, "" if element.bits == 8 else "_packed", "_scale")
    if q.global_scale is None:
        return tensors, {}
    return tensors, {_ORIGINAL_SCALE + key: repr(q.global_scale.item())}


def settings(
    linear: dict[str, str], experts: dict[str, str], ignore: list[str], activations: str | None
) -> dict[str, Any]:
    """Builds the quantization_config from each module's format. In names, * is any expert."""
    activation_format = get_format(activations).name if activations else None
    inputs = {
        w: a for w, allowed in _ACTIVATIONS.items() for a in allowed if a == activation_format
    }
    if "fp8_b128" in experts.values():  # vLLM runs FP8 experts only with FP8 activations.
        inputs["fp8_b128"] = "fp8_g128"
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
                "input_activations": _activation_settings(inputs[format])
                if format in inputs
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
