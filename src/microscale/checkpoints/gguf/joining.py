"""Makes one of the model's tensors from its pieces in a GGUF file, which may differ in type."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from ...formats import FORMATS
from ...models.layers import is_experts, owner_of, packed_shape
from ...numerics.scales import scale_values
from ...ops.codec import dequantize
from ...tensor import QuantizedTensor, format_of
from ..checkpoint import AnyTensor, LazyTensor
from ..values import repack, take
from . import originals
from .layouts import Layout

_FIT_INT8 = {"mxfp4", "mxfp6_e2m3", "mxint8", "int8_g32"}  # int8_g32 holds all these exactly.


def split_qkv(key: str, fused: LazyTensor, skeleton: Any) -> dict[str, LazyTensor]:
    """Splits a fused QKV tensor into Q, K and V. Returns {} if its layer has no such three."""
    attention = f"model.layers.{key.split('.')[1]}.self_attn"
    try:
        heights = [len(skeleton.get_parameter(f"{attention}.{x}_proj.weight")) for x in "qkv"]
    except AttributeError:
        return {}
    parts, first = {}, 0
    for letter, rows in zip("qkv", heights, strict=True):
        part = fused.mapped(functools.partial(take, axis=0, index=slice(first, first + rows)))
        shape, nbytes = (rows, *fused.shape[1:]), fused.nbytes * rows // sum(heights)
        parts[key.replace("qkv", letter)] = dataclasses.replace(part, shape=shape, nbytes=nbytes)
        first += rows
    return parts if fused.shape[0] == first else {}


def in_one_format(layout: Layout, pieces: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Converts the pieces, exactly, to the narrowest format in which they can be joined."""
    formats = {piece.format for piece in pieces.values()}
    first = next(iter(pieces.values()))
    if len(formats) == 1 and (not first.is_packed or layout.keeps_blocks(first.format)):
        return pieces
    if formats <= _FIT_INT8 and layout.keeps_blocks("int8_g32"):
        return {
            key: piece.mapped(functools.partial(_as_int8, key), "int8_g32")
            for key, piece in pieces.items()
        }
    return {key: piece.mapped(_as_float32, "float32") for key, piece in pieces.items()}


def _as_int8(key: str, q: QuantizedTensor) -> QuantizedTensor:
    if q.format == "int8_g32":
        return q
    q = q if q.format == "mxint8" else repack(key, q, FORMATS["mxint8"])
    return QuantizedTensor("int8_g32", q.codes, scale_values(q.scales, format_of(q)), q.shape)


def _as_float32(values: AnyTensor) -> Tensor:
    return values.float() if isinstance(values, Tensor) else dequantize(values)


def joined(
    skeleton: Any, name: str, layout: Layout, pieces: dict[str, LazyTensor], source: str
) -> LazyTensor:
    """Joins pieces of one format. The result's size is theirs in the file."""
    pieces = dict(pieces)
    for key, piece in pieces.items():
        # ggml ignores leading axes of length 1, which its converter writes and its quantizer drops.
        if piece.shape == (1, *layout.shapes[key]) and not piece.is_packed:
            pieces[key] = piece.mapped(lambda values: values[0])
        elif piece.shape != layout.shapes[key]:
            raise ValueError(
                f"{key} has shape {list(piece.shape)} in {source}, but its metadata implies "
                f"{list(layout.shapes[key])}"
            )
    first, (module, attribute) = next(iter(pieces.values())), owner_of(skeleton, name)
    types = sorted({piece.expanded_from for piece in pieces.values() if piece.expanded_from})
    return LazyTensor(
        packed_shape(skeleton, name)
        if first.is_packed
        else tuple(getattr(module, attribute).shape),
        first.format if layout.is_exact else "float32",
        sum(piece.nbytes for piece in pieces.values()),
        lambda *part: layout.to_model([piece.read(*part) for piece in pieces.values()]),
        expanded_from=" and ".join(types) or None,
        is_sliceable=is_experts(module),
    )


def with_original(stored: LazyTensor, piece: LazyTensor, layout: Layout, text: Any) -> LazyTensor:
    """Returns the values that `piece` was computed from if `text` holds them, or else `stored`."""
    values = originals.decode(text, stored.shape)
    if values is None or not torch.equal(layout.to_file(values)[0], piece.read().float()):
        return stored
    return dataclasses.replace(stored, read=values.clone)
