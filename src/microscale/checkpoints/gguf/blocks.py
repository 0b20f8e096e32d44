"""GGUF's tensor types, and conversion between their blocks and our codes and scales."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from ...formats import FORMATS, INT8
from ...numerics.scales import E8M0_BIAS, scale_values
from ...ops.codec import dequantize
from ...tensor import QuantizedTensor, format_of
from ..values import chunks


class TensorType(NamedTuple):
    id: int
    name: str
    format: str | None  # Our format's or dtype's name, or None if we have no such type.
    block: int
    block_bytes: int

    def nbytes(self, shape: Sequence[int]) -> int:
        return math.prod(shape) // self.block * self.block_bytes


_READABLE = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "Q8_0": "int8_g32",
    "MXFP4": "mxfp4",
    "NVFP4": "nvfp4",
}
# Upstream llama.cpp lacks these types. A block is one scale byte, then codes in our bit order.
FORK_TYPES = (
    TensorType(70, "MXFP6_E2M3", "mxfp6_e2m3", 32, 25),
    TensorType(71, "MXFP6_E3M2", "mxfp6_e3m2", 32, 25),
    TensorType(72, "MXFP8_E4M3", "mxfp8_e4m3", 32, 33),
    TensorType(73, "MXFP8_E5M2", "mxfp8_e5m2", 32, 33),
)
TYPES = {
    int(kind): TensorType(int(kind), kind.name, _READABLE.get(kind.name), *sizes)
    for kind, sizes in gguf.GGML_QUANT_SIZES.items()
} | {kind.id: kind for kind in FORK_TYPES}
# A llama.cpp MXFP6 proposal, now closed, used ids 40 and 41. Upstream gave them to other types.
PROPOSAL_TYPES = TYPES | {40: TYPES[71]._replace(id=40), 41: TYPES[70]._replace(id=41)}
BY_FORMAT = {kind.format: kind for kind in TYPES.values() if kind.format}
Q8_0 = BY_FORMAT["int8_g32"]
# Q4_0 holds int4_g32 if the scales fit float16. It is read as that only where our record says so.
Q4_0 = TYPES[gguf.GGMLQuantizationType.Q4_0]
Q4_0_AS_INT4 = Q4_0._replace(format="int4_g32")
_INT4_STEPS, _INT4_OFFSETS = 4, 0x88  # Q4_0 adds 8 to each integer, which flips its top bit.

# Formats that can be stored as Q8_0. Multiplying an element by the factor gives an exact int8.
_STEPS = {"mxint8": 64, "int8_g32": 64, "mxfp6_e2m3": 8}
# In these 4-bit types, byte j of an n-element block holds elements j and j + n/2. In our layout,
# byte j holds elements 2j and 2j + 1.
_SPLIT_HALVES = ("MXFP4", "NVFP4")
_EXPANDED_AT_ONCE = 1 << 18  # The gguf package makes several temporaries of this many values.


@functools.cache
def can_expand(kind: TensorType) -> bool:
    """Whether we lack this type, such as Q4_K, but the gguf package can decode it to float32."""
    if kind.format or kind.id not in TYPES:
        return False
    try:
        _expand(torch.zeros(kind.block_bytes, dtype=torch.uint8, device="cpu"), kind)
    except NotImplementedError:
        return False
    return True


def _expand(data: Tensor, kind: TensorType) -> Tensor:
    blocks, step = data.view(-1, kind.block_bytes), _EXPANDED_AT_ONCE // kind.block
    values = torch.empty(len(blocks), kind.block, dtype=torch.float32, device="cpu")
    for part, out in zip(blocks.split(step), values.split(step), strict=True):
        with np.errstate(all="ignore"):  # A damaged scale gives a NaN, which saving refuses.
            floats = gguf.dequantize(part.view(1, -1).numpy(), gguf.GGMLQuantizationType(kind.id))
        out.copy_(torch.from_numpy(floats).view_as(out))
    return values


def decode(data: Tensor, kind: TensorType, shape: tuple[int, ...]) -> Tensor | QuantizedTensor:
    """Decodes a tensor's bytes from a GGUF file. NVFP4 gets a global scale of 1."""
    if kind.format is None:
        return _expand(data, kind).view(shape)
    if kind.format not in FORMATS:
        return data.view(getattr(torch, kind.format)).view(shape)
    format, blocks = FORMATS[kind.format], data.view(-1, kind.block_bytes)
    scale_bytes = kind.block_bytes - kind.block * format.element.bits // 8
    scales, codes = (blocks[:, :scale_bytes].clone(), blocks[:, scale_bytes:].contiguous())
    if kind is Q8_0:
        scales = scales.view(torch.float16).float() * _STEPS["int8_g32"]
    elif kind is Q4_0_AS_INT4:
        scales = scales.view(torch.float16).float() * _INT4_STEPS
        codes = _from_halves(codes) ^ _INT4_OFFSETS
    elif kind.name in _SPLIT_HALVES:
        codes = _from_halves(codes.view(-1, format.block // 2))
    global_scale = torch.ones((), dtype=torch.float32) if format.has_global_scale else None
    codes, scales = codes.view(format.codes_shape(shape)), scales.view(format.scales_shape(shape))
    return QuantizedTensor(format.name, codes, scales, shape, global_scale)


def type_for(format: str, columns: int, packed: bool) -> TensorType | None:
    """Returns the GGUF block type for this format and row length, or None if there is none."""
    kind = Q4_0 if format == Q4_0_AS_INT4.format else BY_FORMAT.get(format)
    if kind is None or (kind in FORK_TYPES and not packed):
        kind = Q8_0 if format in _STEPS else None
    return kind if kind and columns % kind.block == 0 else None


def encode(q: QuantizedTensor, packed: bool) -> tuple[TensorType, Tensor] | None:
    """Returns a GGUF type that holds `q` exactly and its bytes, or None. Omits any global scale."""
    kind = type_for(q.format, q.shape[-1], packed)
    if kind is Q8_0:
        return _as_q8_0(q)
    if kind is Q4_0:
        return _as_q4_0(q)
    if kind is None or (q.format == "nvfp4" and (q.scales > 127).any()):
        return None  # ggml's E4M3 scales have no sign bit.
    count, codes = q.shape.numel() // kind.block, q.codes
    if kind.name in _SPLIT_HALVES:
        codes = _to_halves(codes.reshape(-1, format_of(q).block // 2))
    return kind, torch.cat([q.scales.reshape(count, -1), codes.reshape(count, -1)], 1)


def _as_q8_0(q: QuantizedTensor) -> tuple[TensorType, Tensor] | None:
    count = q.shape.numel() // Q8_0.block
    codes, steps = q.codes.reshape(count, -1), _STEPS[q.format]
    blocks = torch.empty(count, Q8_0.block_bytes, dtype=torch.uint8)
    integers = blocks[:, 2:].view(torch.int8)
    if format_of(q).element == INT8:
        integers.copy_(codes.view(torch.int8))
    else:
        for rows in chunks(integers.shape):  # A scale of `steps` turns values into integers.
            scales = codes.new_full((len(codes[rows]), 1), E8M0_BIAS + int(math.log2(steps)))
            integers[rows] = dequantize(QuantizedTensor(q.format, codes[rows], scales))

    if (halves := _half_scales(q, steps, integers)) is None:
        return None
    blocks[:, :2] = halves
    return Q8_0, blocks


def _as_q4_0(q: QuantizedTensor) -> tuple[TensorType, Tensor] | None:
    codes = q.codes.reshape(-1, Q4_0.block // 2)
    if (scales := _half_scales(q, _INT4_STEPS, codes)) is None:
        return None
    return Q4_0, torch.cat([scales, _to_halves(codes ^ _INT4_OFFSETS)], 1)


def _half_scales(q: QuantizedTensor, steps: int, blocks: Tensor) -> Tensor | None:
    """Returns each block's step as float16's two bytes, or None if one that matters would round."""
    wanted = scale_values(q.scales, format_of(q)).reshape(-1) / steps
    halves = wanted.half()
    unfit = halves.float() != wanted
    return None if blocks[unfit].any() else halves.masked_fill(unfit, 0)[:, None].view(torch.uint8)


def _to_halves(codes: Tensor) -> Tensor:
    result = torch.empty_like(codes)
    for rows in chunks(codes.shape):
        first, second = _as_words(codes[rows]).unbind(1)
        even, odd = _merge_nibbles(first, second)
        pairs = even.view(torch.uint8).short() | odd.view(torch.uint8).short() << 8
        result[rows] = pairs.view(torch.uint8).view(-1, codes.shape[1])
    return result


def _from_halves(codes: Tensor) -> Tensor:
    result = torch.empty_like(codes)
    for rows in chunks(codes.shape):
        pairs = codes[rows].view(torch.int16)
        even, odd = (_as_words(part.to(torch.uint8), 1)[:, 0] for part in (pairs, pairs >> 8))
        result[rows] = torch.stack(_merge_nibbles(even, odd), 1).view(torch.uint8)
    return result


def _as_words(block_bytes: Tensor, words: int = 2) -> Tensor:
    """Views each row as `words` integers, since arithmetic on short runs of bytes is slow."""
    return block_bytes.view(torch.int64 if block_bytes.shape[1] == 8 * words else torch.int32)


def _merge_nibbles(one: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """Returns bytes made of both inputs' low nibbles, and of their high nibbles. Self-inverse."""
    low = int.from_bytes(b"\x0f" * one.itemsize, "little")
    return one & low | (other & low) << 4, one >> 4 & low | other & ~low
