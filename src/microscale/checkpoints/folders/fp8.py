"""The quant_method "fp8", which DeepSeek, Qwen, MiniMax, Mistral and others publish."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ...formats import FORMATS
from ...numerics.scales import as_e8m0
from ...tensor import QuantizedTensor
from ..checkpoint import ALL, Checkpoint, LazyTensor
from .layouts import E4M3_DTYPES, E8M0_DTYPES, FLOAT_SCALE_DTYPES, Parts, transposed
from .naming import KeyMap

Block = tuple[int, int]  # The rows and columns that share a scale.

_BLOCK = (128, 128)
_SCALE_DTYPES = (*FLOAT_SCALE_DTYPES, *E8M0_DTYPES)
_FP4_DTYPE = "int8"  # Each byte holds two E2M1 codes, the even element in the low nibble.
# The starts of the dtypes that can only be codes. E5M2 and AMD's FNUZ are found, and then refused.
_CODE_DTYPES = ("float8_", "f8_", _FP4_DTYPE)
# Each row gives the end of a scale's key, and the end of its weight's key. Every scale is a
# multiplier, despite the name of the first.
_SCALE_KEYS = (
    ("_scale_inv", ""),
    ("_scale", ""),  # vLLM's own checkpoints, and fbgemm_fp8
    (".scale", ".weight"),  # DeepSeek-V4
    (".qscale_weight", ".weight"),  # Mistral
)


def read(parts: Parts) -> None:
    """Reads matrices and fused stacks of experts. A scale's shape shows what it applies to."""
    block = _declared_block(parts)
    scale_keys = {
        key: stem + ending
        for ending, weight in _SCALE_KEYS
        for stem in parts.stems(ending)
        # Some models have ordinary parameters that are named like scales.
        if (key := stem + weight) in parts.tensors
        and parts.tensors[key].format.lower().startswith(_CODE_DTYPES)
    }
    swapped = {key for key in scale_keys if _is_transposed(parts, key)}
    for key, scale_key in scale_keys.items():
        codes = parts.take(key, (*E4M3_DTYPES, _FP4_DTYPE))
        scales = parts.take(scale_key, _SCALE_DTYPES)
        if len(codes.shape) not in (2, 3):
            raise ValueError(f"{key} has shape {list(codes.shape)} in {parts.source}: no matrix")
        if len(codes.shape) == 3 and f"{key}_bias" in parts.tensors:
            raise ValueError(
                f"{key} is FP8 with biases in {parts.source}, where the order of its gate and up "
                "rows is unknown; load the model's MXFP4 or unquantized release"
            )
        if codes.format == _FP4_DTYPE:
            format = "mxfp4" if scales.format in E8M0_DTYPES else "fp4_g32"
            parts.put(key, format, (*codes.shape[:-1], 2 * codes.shape[-1]), codes, scales)
        elif key in swapped:
            put(parts, key, _transposed(codes), _transposed(scales), block and block[::-1])
        else:
            put(parts, key, codes, scales, block)


def _declared_block(parts: Parts) -> Block | None:
    """Checks the settings. Returns the block, or None if scales are by tensor or by channel."""
    settings = parts.settings
    known = {
        "fmt": ("e4m3", "e4m3fn", "float8_e4m3fn"),
        "activation_scheme": ("dynamic", "static"),
        "expert_dtype": ("fp8", "fp4"),
    }
    for name, values in known.items():
        if settings.get(name) is not None and str(settings[name]).lower() not in values:
            raise ValueError(
                f"{parts.source} has the {name} {settings[name]!r} in its quantization_config; "
                f"microscale reads {' or '.join(values)}"
            )
    block = settings.get("weight_block_size", list(_BLOCK))
    if block is None:
        return None
    is_pair = isinstance(block, list) and [type(n) for n in block] == [int, int] and min(block) > 0
    if not is_pair or block[1] % (32 if settings.get("scale_fmt") == "ue8m0" else 128):
        raise ValueError(
            f"{parts.source} has the weight_block_size {block}; microscale reads FP8 blocks whose "
            "width is a multiple of 128, or of 32 with the scale_fmt ue8m0"
        )
    return block[0], block[1]


def _is_transposed(parts: Parts, key: str) -> bool:
    """Whether a fused stack is stored [E, K, N], as Llama 4's and Qwen3-VL's are.

    Only then are gate_up's columns twice down's rows, and gate_up's rows as many as down's columns.
    """
    module = key.rpartition(".")[0]
    gate_up, down = (parts.tensors.get(f"{module}.{own}") for own in ("gate_up_proj", "down_proj"))
    if gate_up is None or down is None or len(down.shape) != 3:
        return False
    return gate_up.shape[1:] == (down.shape[2], 2 * down.shape[1])


def _transposed(stored: LazyTensor) -> LazyTensor:
    return transposed(stored) if len(stored.shape) == 3 else stored  # or one scale for each expert


def _grid(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    return (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))


def _find_block(
    key: str, shape: tuple[int, ...], scales: LazyTensor, declared: Block | None
) -> Block | None:
    """Returns the block that each scale covers, or None if their shape fits no layout."""
    if declared and scales.shape == _grid(shape, declared):
        return declared
    *stack, rows, columns = shape
    per_matrix = scales.count / max(stack[0], 1) if stack else scales.count
    # Scales by tensor or channel form a vector, which writers give different axes of length 1.
    if sum(length > 1 for length in scales.shape[len(stack) :]) > 1:
        return None
    heights: dict[float, int] = {1: rows, rows: 1}
    if stack and key.endswith("gate_up_proj") and scales.shape[1:2] == (2,):
        heights[2] = rows // 2  # The gate and up each keep the scale that they had apart.
    return (heights[per_matrix], columns) if per_matrix in heights else None


def put(
    parts: Parts, key: str, codes: LazyTensor, scales: LazyTensor, declared: Block | None
) -> None:
    """Adds E4M3 codes in the coarsest format that holds their scales, each repeated as needed."""
    block = _find_block(key, codes.shape, scales, declared) if codes.count else None
    fitting = [
        format
        for format in (FORMATS[name] for name in ("fp8_b128", "fp8_g128", "mxfp8_e4m3"))
        if block
        and (block[0] % format.block_rows == 0 or block[0] >= codes.shape[-2])
        and (block[1] % format.block == 0 or block[1] >= codes.shape[-1])
        and (format.scale == "float32" or scales.format in E8M0_DTYPES)
    ]
    if block is None or not fitting:
        raise ValueError(
            f"{key} has codes {list(codes.shape)} and {scales.format} scales {list(scales.shape)} "
            f"in {parts.source}, which do not make FP8 by tensor, channel or weight_block_size"
        )
    # MXFP8 goes first if it is the stored format, so that a narrow matrix gets it like the others.
    format = fitting[-1] if block == declared and block[1] % 128 else fitting[0]
    (*_, height, width), grid = codes.shape, _grid(codes.shape, block)

    def read_scales(part: slice = ALL) -> Tensor:
        values = scales.read(part).reshape(-1, *grid[1:])
        if scales.format in E8M0_DTYPES:
            is_kept = format.scale == "e8m0"
            values = values.view(torch.uint8 if is_kept else torch.float8_e8m0fnu)
        values = values if format.scale == "e8m0" else values.float()
        rows = torch.arange(0, height, format.block_rows) // block[0]
        return values[..., rows[:, None], torch.arange(0, width, format.block) // block[1]]

    shape = format.scales_shape(codes.shape)
    repeated = dataclasses.replace(scales, shape=shape, read=read_scales)
    parts.put(key, format.name, codes.shape, codes, repeated)


def can_hold(source: Checkpoint) -> bool:
    """Whether a model that was published in this layout can be saved in it again."""
    naming, origin = KeyMap(source.skeleton), source.record.origin
    packed = {name: stored for name, stored in source.tensors.items() if stored.is_packed}
    carried = {key: stored for key, stored in source.carried.tensors.items() if stored.is_packed}
    experts = {name for name, weight in source.packable.items() if weight.kind == "experts"}
    experts |= {key for key in carried if ".experts." in key}
    if "fp8_b128" in str(origin.get("scale_rules")):  # A recipe made it, so it was not published.
        return False
    for name in packed:
        weight = source.packable.get(name)
        if weight is None or weight.kind == "embeddings":
            return False
        if weight.kind != "experts" and not naming.key(name).endswith(".weight"):
            return False
        if weight.kind == "experts":
            keys, stored = naming.expert_keys(name, always=False), packed[name]
            # Gate and up are stored apart, so no block may hold rows of both.
            rows = FORMATS[stored.format].block_rows
            if keys is None or (len(keys[0]) > 1 and stored.shape[1] // 2 % rows):
                return False
    if any(len(stored.shape) != 2 for stored in carried.values()):
        return False

    everything = packed | carried
    linear = [stored for name, stored in everything.items() if name not in experts]
    formats = {stored.format for name, stored in everything.items() if name in experts}
    if any(stored.format != "fp8_b128" for stored in linear):
        return False
    if any(map(_misleads_transformers, everything.values())):
        return False
    if formats != {"mxfp4"}:
        return formats <= {"fp8_b128"}
    # Beside FP4 experts, which only DeepSeek-V4's loaders take, vLLM casts every scale to E8M0.
    if not _is_deepseek_v4(source) or not linear:
        return False
    return all(_are_e8m0(stored.read().scales) for stored in linear)


def _misleads_transformers(stored: LazyTensor) -> bool:
    """Whether transformers would silently spread a short last block's scales evenly, on a CPU."""
    lengths = stored.shape[-2:] if stored.format == "fp8_b128" else ()
    return any(n > 128 and n % 128 and n % -(-n // 128) == 0 for n in lengths)


def _is_deepseek_v4(source: Checkpoint) -> bool:
    return bool(source.skeleton.config.model_type == "deepseek_v4")


def _are_e8m0(scales: Tensor) -> bool:
    return bool(as_e8m0(scales)[1].all())


class Encoder:
    """Stores the matrices of a model that passes `can_hold`."""

    def __init__(self, source: Checkpoint) -> None:
        self._is_v4 = _is_deepseek_v4(source)
        tensors = (source.tensors | source.carried.tensors).values()
        self._has_fp4 = any(stored.format == "mxfp4" for stored in tensors)
        self._are_e8m0 = True

    def encode(self, key: str, q: QuantizedTensor) -> dict[str, Tensor]:
        scale_key = f"{key.removesuffix('.weight')}.scale" if self._is_v4 else f"{key}_scale_inv"
        if q.format == "mxfp4":
            codes = q.codes[:, : -(-q.shape[1] // 2)].view(torch.int8)
            return {key: codes, scale_key: q.scales.view(torch.float8_e8m0fnu)}
        self._are_e8m0 = self._are_e8m0 and _are_e8m0(q.scales)
        scales = as_e8m0(q.scales)[0].view(torch.float8_e8m0fnu) if self._has_fp4 else q.scales
        return {key: q.codes[:, : q.shape[1]].view(torch.float8_e4m3fn), scale_key: scales}

    def settings(self, unquantized: list[str]) -> dict[str, Any]:
        """Returns the quantization_config. Call it after every matrix is encoded."""
        settings = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(_BLOCK),
            "modules_to_not_convert": unquantized,
        }
        settings |= {"scale_fmt": "ue8m0"} if self._are_e8m0 else {}
        return settings | (
            {"expert_dtype": "fp4" if self._has_fp4 else "fp8"} if self._is_v4 else {}
        )
