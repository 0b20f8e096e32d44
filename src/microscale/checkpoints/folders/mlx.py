"""Reads the folders of Apple's mlx-lm.

A quantized module has a uint32 `weight`, whose rows are little-endian bit streams, and `scales`.
mlx-lm also renames and changes some models' tensors as it converts them. This undoes those changes,
so it takes only the architectures that have been compared with mlx-lm.
"""

import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...display import listed
from ...formats import FORMATS
from ...numerics.elements import regroup
from ...ops.codec import dequantize
from ..checkpoint import ALL, AnyTensor, LazyTensor
from ..values import chunks, concatenate
from .layouts import FLOAT_SCALE_DTYPES, Parts, transposed
from .naming import with_prefix

_MODES = {"mxfp4": "mxfp4", "mxfp8": "mxfp8_e4m3", "nvfp4": "nvfp4"}
_AFFINE_BITS = (2, 3, 4, 5, 6, 8)
_NVFP4_RANGE = 6 * 448  # MLX's `global_scale` is the amax, which is this times our multiplier.
_STACK = re.compile(
    r"(?P<block>.+?)\.(switch_mlp|experts\.switch_glu|experts)\.(?P<matrix>\w+_proj|fc[12])\.weight"
)
_SHIFTED_NORM = re.compile(r"((input|post_attention)_layernorm|model\.norm|\.[qk]_norm)\.weight$")


def read(parts: Parts) -> None:
    _check_settings(parts)
    expanded = []
    for module in parts.stems(".scales"):
        if parts.tensors[f"{module}.scales"].format == "uint8":
            _put_packed(parts, module)
        else:
            _put_affine(parts, module)
            expanded.append(module)
    if expanded:
        warnings.warn(
            f"{len(expanded)} layers of {parts.source} in MLX's affine mode, such as "
            f"{expanded[0]}, are expanded to floats; a recipe with --requantize (requantize=True) "
            "can pack them again",
            stacklevel=1,
        )
    for undo in (_join_experts, *MODEL_TYPES[parts.model_type]):
        undo(parts)


def _check_settings(parts: Parts) -> None:
    settings, source = parts.settings, parts.source
    modules = {f" in {name}": own for name, own in settings.items() if isinstance(own, dict)}
    has_packed_experts = False
    for where, own in {"": settings, **modules}.items():
        mode, bits, size = own.get("mode", "affine"), own.get("bits"), own.get("group_size")
        format = FORMATS.get(_MODES.get(str(mode), ""))
        is_affine = mode == "affine" and bits in _AFFINE_BITS and isinstance(size, int) and size > 0
        if not is_affine and not (format and (bits, size) == (format.element.bits, format.block)):
            raise ValueError(
                f"{source} has MLX's mode {mode!r} with bits {bits} and group_size {size}{where}; "
                f"microscale reads the modes {', '.join(_MODES)}"
            )
        has_packed_experts |= bool(format and _STACK.fullmatch(f"{where}.weight"))
    # A few affine layers, such as routers, are expanded. A whole model would hardly fit.
    if settings.get("mode", "affine") == "affine" and not has_packed_experts:
        raise ValueError(
            f"{source} has MLX's mode 'affine', which microscale cannot keep packed; convert the "
            "original with --q-mode mxfp4"
        )
    if parts.model_type not in MODEL_TYPES:
        raise ValueError(
            f"{source} is an MLX folder with the model_type {parts.model_type!r}, whose tensors "
            f"mlx-lm may have changed; of MLX, microscale reads {', '.join(MODEL_TYPES)}"
        )
    if parts.config.get("quantize_activations"):
        parts.unfollowed = "quantize_activations"


def _module_settings(parts: Parts, module: str) -> dict[str, Any]:
    own = parts.settings.get(module)
    return own if isinstance(own, dict) else parts.settings


def _put_packed(parts: Parts, module: str) -> None:
    mode = _module_settings(parts, module).get("mode", "affine")
    if mode not in _MODES:
        raise ValueError(f"{module} has uint8 scales in {parts.source}, but the mode {mode!r}")
    format = FORMATS[_MODES[mode]]
    codes = parts.take(f"{module}.weight", ["uint32"])
    if len(codes.shape) not in (2, 3):
        raise ValueError(f"{module}.weight has shape {list(codes.shape)} in {parts.source}")
    shape = (*codes.shape[:-1], codes.shape[-1] * 32 // format.element.bits)
    global_scale = None
    if format.has_global_scale:
        global_scale = LazyTensor((), "float32", 0, lambda part=ALL: torch.ones(()).float())
        if f"{module}.global_scale" in parts.tensors:  # Only experts have one, each its own.
            amax = parts.take(f"{module}.global_scale", ["float32"], axes=1)
            global_scale = amax.mapped(lambda stored: stored.view(-1, 1, 1) / _NVFP4_RANGE)
    scales = parts.take(f"{module}.scales", ["uint8"])
    parts.put(f"{module}.weight", format.name, shape, codes, scales, global_scale)


def _put_affine(parts: Parts, module: str) -> None:
    """Expands `scale * code + bias` to the scales' dtype, as MLX's own dequantizer does."""
    key, settings = f"{module}.weight", _module_settings(parts, module)
    codes = parts.take(key, ["uint32"])
    scales, biases = (parts.take(f"{module}.{s}", FLOAT_SCALE_DTYPES) for s in ("scales", "biases"))
    bits, size = settings["bits"], settings["group_size"]
    fits = len(codes.shape) == len(scales.shape) > 1 and scales.shape == biases.shape
    shape = (*scales.shape[:-1], size * scales.shape[-1]) if fits else ()
    if not fits or (*codes.shape[:-1], codes.shape[-1] * 32 / bits) != shape:
        raise ValueError(
            f"{key} has codes {list(codes.shape)} and scales {list(scales.shape)} in "
            f"{parts.source}, which do not make {bits} bits in groups of {size}"
        )

    def read(part: slice = ALL) -> Tensor:
        data = codes.read(part).view(torch.uint8).flatten(0, -2)
        scale, bias = (own.read(part).flatten(0, -2)[..., None] for own in (scales, biases))
        values = scale.new_empty(*scale.shape[:2], size)
        for rows in chunks((len(data), shape[-1])):
            steps = regroup(data[rows], 8, bits).unflatten(-1, (-1, size))
            values[rows] = steps * scale[rows].float() + bias[rows]
        return values.view(-1, *shape[1:])

    nbytes = codes.nbytes + scales.nbytes + biases.nbytes
    parts.tensors[key] = LazyTensor(shape, scales.format, nbytes, read, f"affine{bits}")


def _join_experts(parts: Parts) -> None:
    """Joins the stacks of gate and up matrices, which MLX keeps apart, each as [E, N, K]."""
    names = {"gate_proj": "gate_up_proj", "fc1": "up_proj", "fc2": "down_proj"}
    for match in filter(None, map(_STACK.fullmatch, list(parts.tensors))):
        if match["matrix"] == "up_proj":
            continue
        key = f"{match['block']}.experts.{names.get(match['matrix'], match['matrix'])}"
        stem = match.string[: match.start("matrix")]
        matrices = ["gate_proj", "up_proj"] if key.endswith("gate_up_proj") else [match["matrix"]]
        stack = _joined(parts, [f"{stem}{matrix}.weight" for matrix in matrices], _by_rows)
        if parts.model_type == "gpt_oss":
            if not stack.is_packed:  # Floats would need the model's own transposed order.
                raise ValueError(f"{match.string} is not MXFP4 in {parts.source}, as gpt-oss's is")
            biases = [f"{stem}{matrix}.bias" for matrix in matrices]
            parts.tensors[f"{key}_bias"] = _joined(parts, biases, _interleaved)
        parts.tensors[key] = stack


def _by_rows(stacks: list[AnyTensor]) -> AnyTensor:
    return concatenate(stacks, 1)


def _interleaved(biases: list[Any]) -> AnyTensor:
    return torch.stack(biases, -1).flatten(-2)


def _joined(parts: Parts, keys: list[str], join: Callable[[list[Any]], AnyTensor]) -> LazyTensor:
    """Takes out equal stacks, and joins them along their second axis."""
    first = parts.tensors.get(keys[0])
    stacks = [parts.take(key, [first.format] if first else []) for key in keys]
    shape = stacks[0].shape
    if len(shape) < 2 or any(stack.shape != shape for stack in stacks):
        raise ValueError(f"{listed(keys)} in {parts.source} are not stacks of one shape")
    return LazyTensor(
        (shape[0], len(keys) * shape[1], *shape[2:]),
        stacks[0].format,
        sum(stack.nbytes for stack in stacks),
        lambda part=ALL: join([stack.read(part) for stack in stacks]),
        stacks[0].expanded_from,
        is_sliceable=True,
    )


def _transpose_convolutions(parts: Parts) -> None:
    for key, stored in parts.tensors.items():
        if key.endswith("conv1d.weight") and len(stored.shape) == 3:
            parts.tensors[key] = transposed(stored)


def _unshift_norms(parts: Parts) -> None:
    """MLX stores 1 + w for norms that multiply by it. In float32, taking the 1 off is exact."""
    for key in filter(_SHIFTED_NORM.search, list(parts.tensors)):
        parts.tensors[key] = parts.take(key, FLOAT_SCALE_DTYPES)
        parts.change(key, "float32", lambda stored: stored.float() - 1)


def _join_latent_attention(parts: Parts) -> None:
    """Rebuilds `kv_b_proj` from each head's key matrix, which is transposed, and value matrix."""
    layers = parts.stems(".embed_q.weight")
    if any(parts.tensors[f"{layer}.embed_q.weight"].is_packed for layer in layers):
        warnings.warn(
            f"kv_b_proj is expanded to floats in {len(layers)} layers of {parts.source}, since "
            "MLX quantizes its halves along different axes",
            stacklevel=1,
        )
    for layer in layers:
        keys, values = (
            parts.take(f"{layer}.{name}.weight", [*FLOAT_SCALE_DTYPES, *FORMATS], axes=3)
            for name in ("embed_q", "unembed_out")
        )
        if keys.shape[:2] != values.shape[::2]:
            raise ValueError(f"embed_q and unembed_out of {layer} do not fit in {parts.source}")
        parts.tensors[f"{layer}.kv_b_proj.weight"] = _latent_projection(keys, values)


def _latent_projection(keys: LazyTensor, values: LazyTensor) -> LazyTensor:
    def read(part: slice = ALL) -> Tensor:
        k, v = (dequantize(own.read()) if own.is_packed else own.read() for own in (keys, values))
        return torch.cat([k.mT.float(), v.float()], 1).flatten(0, 1)[part]

    heads, rank, width = keys.shape
    shape, origin = (heads * (width + values.shape[1]), rank), keys.is_packed and keys.format
    return LazyTensor(shape, "float32", keys.nbytes + values.nbytes, read, origin or None)


def _rename_text_model(parts: Parts) -> None:
    """Moves a multimodal model's layers from MLX's `language_model.model` back to their place."""
    prefixes = {"language_model.model.": "model.language_model.", "language_model.": ""}
    parts.tensors = {with_prefix(key, prefixes): stored for key, stored in parts.tensors.items()}


_DELTA_NET = (_transpose_convolutions, _unshift_norms)
# What to undo for each model_type, besides the stacking of experts.
MODEL_TYPES: dict[Any, tuple[Callable[[Parts], None], ...]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), ()),
    **dict.fromkeys(("gpt_oss", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe", "granitemoe"), ()),
    **dict.fromkeys(("glm4_moe", "minimax_m2", "deepseek_v2", "gemma4_text"), ()),
    **dict.fromkeys(("deepseek_v3", "kimi_k2", "glm4_moe_lite"), (_join_latent_attention,)),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), (*_DELTA_NET, _rename_text_model)),
    "qwen3_next": _DELTA_NET,
    "nemotron_h": (_transpose_convolutions,),
    "gemma4": (_rename_text_model,),
}
