"""Joins a `weight` and its `weight_scale`, which ModelOpt, Quark and compressed-tensors share.

Their settings pick modules by wildcards and class names, each in its own way. So a weight's scheme
is found from the dtypes and shapes of its tensors, among the schemes that the settings declare.
"""

import dataclasses
from collections.abc import Collection, Sequence

from ...formats import FORMATS
from ..checkpoint import ALL, AnyTensor, LazyTensor
from ..values import stack
from . import fp8
from .layouts import E4M3_DTYPES, E8M0_DTYPES, FLOAT_SCALE_DTYPES, Parts

# A scheme is the name of a format, or one of these.
FP8_TENSOR, FP8_CHANNEL, FP8_BLOCK = "FP8 by tensor", "FP8 by channel", "FP8 by block"
_FP8_SCHEMES = (FP8_TENSOR, FP8_CHANNEL, FP8_BLOCK)
_SCALE_DTYPES = {"e8m0": E8M0_DTYPES, "e4m3": E4M3_DTYPES, "float32": FLOAT_SCALE_DTYPES}


def find_scheme(parts: Parts, key: str, codes_key: str, declared: Collection[str]) -> str:
    """Returns the declared scheme that a matrix's codes and `{key}_scale` fit."""
    if codes_key not in parts.tensors:
        raise ValueError(f"{parts.source} lacks {codes_key}; download the model again")
    codes, scales = parts.tensors[codes_key], parts.tensors[f"{key}_scale"]
    # Where two schemes fit, such as a tensor that is one block, they give the same values.
    for scheme in sorted(declared):
        if len(codes.shape) == 2 and _fits(scheme, codes, scales):
            return scheme
    raise ValueError(
        f"{codes_key} is {codes.format} {list(codes.shape)} and its scale is {scales.format} "
        f"{list(scales.shape)} in {parts.source}, which do not make "
        f"{' or '.join(sorted(declared)) or 'any format that it declares'}"
    )


def _fits(scheme: str, codes: LazyTensor, scales: LazyTensor) -> bool:
    rows, width = codes.shape
    if scheme in _FP8_SCHEMES:
        high, wide = FORMATS["fp8_b128"].scales_shape(codes.shape)
        shapes = {
            FP8_TENSOR: [(), (1,), (1, 1)],
            FP8_CHANNEL: [(rows,), (rows, 1)],
            # ModelOpt keeps the axes that it reduced, and drops them all if there is one block.
            FP8_BLOCK: [(high, wide), (high, 1, wide, 1), *[()] * (high * wide == 1)],
        }
        is_fp8 = codes.format in E4M3_DTYPES and scales.format in FLOAT_SCALE_DTYPES
        return is_fp8 and scales.shape in shapes[scheme]
    format = FORMATS[scheme]
    bits = format.element.bits
    return (
        codes.format in (E4M3_DTYPES if bits == 8 else ("uint8",))
        and scales.format in _SCALE_DTYPES[format.scale]
        and scales.shape == format.scales_shape((rows, width * 8 // bits))
    )


def put_scheme(
    parts: Parts, key: str, codes_key: str, scheme: str, global_scale: LazyTensor | None = None
) -> None:
    """Joins a matrix for which `find_scheme` returned `scheme`."""
    codes, scales = parts.tensors.pop(codes_key), parts.tensors.pop(f"{key}_scale")
    if scheme not in _FP8_SCHEMES:
        shape = codes.shape[0], codes.shape[1] * 8 // FORMATS[scheme].element.bits
        parts.put(key, scheme, shape, codes, scales, global_scale)
        return
    if scheme == FP8_BLOCK:
        blocks = FORMATS["fp8_b128"].scales_shape(codes.shape)
        scales = dataclasses.replace(scales.mapped(lambda s: s.reshape(blocks)), shape=blocks)
    parts.types[key] = scheme
    fp8.put(parts, key, codes, scales, (128, 128) if scheme == FP8_BLOCK else None)


def put_weight(parts: Parts, key: str, declared: Collection[str]) -> None:
    """Joins a matrix of ModelOpt or Quark. NVFP4's global scale is `{key}_scale_2`."""
    scheme = find_scheme(parts, key, key, declared)
    global_scale = parts.take_scalar(f"{key}_scale_2") if scheme == "nvfp4" else None
    put_scheme(parts, key, key, scheme, global_scale)


def weight_keys(parts: Parts) -> list[str]:
    """Returns the keys of the weights that have a scale."""
    return [key for key in parts.stems("_scale") if key.endswith(".weight")]


def expert_of(experts: LazyTensor, index: int) -> LazyTensor:
    """Returns one expert's part of a stack, as a tensor that is read whole."""
    nbytes = experts.nbytes // experts.shape[0]
    return LazyTensor(
        experts.shape[1:],
        experts.format,
        nbytes,
        lambda part=ALL: experts.read(slice(index, index + 1))[0],
    )


def stack_of(key: str, experts: Sequence[LazyTensor], source: str) -> LazyTensor:
    """Stacks the experts' matrices, or their biases."""
    first = experts[0]
    if any((expert.shape, expert.format) != (first.shape, first.format) for expert in experts):
        raise ValueError(f"the experts of {key} differ in shape or format in {source}")

    def read(part: slice = ALL) -> AnyTensor:
        chosen = experts[part]
        return stack(len(chosen), lambda index: chosen[index].read())

    nbytes = sum(expert.nbytes for expert in experts)
    return LazyTensor((len(experts), *first.shape), first.format, nbytes, read, is_sliceable=True)
