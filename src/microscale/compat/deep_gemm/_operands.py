"""Reads DeepGEMM's (data, scales) pairs as quantized tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...arguments import check_tensor
from ...formats import FORMATS
from ...numerics.scales import from_words, scale_values
from ...ops.custom_ops import is_traced
from ...tensor import QuantizedTensor
from .._tensors import wrap
from .._weight_cache import prepared
from . import _scales
from .utils.math import ceil_div, transpose_packed_fp4

Pair = tuple[Tensor, Tensor]
Tile = tuple[int, int]  # How many rows and columns share one scale.
Recipe = tuple[int, int, int]  # The rows of a, the rows of b and the columns that share one.

_BITS = {torch.float8_e4m3fn: 8, torch.int8: 4, torch.uint8: 4, torch.float4_e2m1fn_x2: 4}
_DATA_DTYPES = tuple(_BITS)
_FLOAT_SCALES = (torch.float32, torch.bfloat16)
_SCALE_DTYPES = (*_FLOAT_SCALES, torch.int32, torch.uint8, torch.float8_e8m0fnu)

# For an element's bits and a tile: the format for float scales, and the one for E8M0 scales. If
# that format has scales for each row and the tile is taller, they are repeated. Without a recipe,
# the first tile that fits the scales' shape applies; where several fit, they mean the same.
_FORMATS = {
    (8, (1, 128)): ("fp8_g128", "fp8_g128"),
    (8, (128, 128)): ("fp8_b128", "fp8_b128"),
    (8, (1, 32)): ("mxfp8_e4m3", "mxfp8_e4m3"),
    (8, (32, 32)): ("mxfp8_e4m3", "mxfp8_e4m3"),
    (4, (1, 128)): ("fp4_g128", "fp4_g128"),
    (4, (1, 32)): ("fp4_g32", "mxfp4"),
    (4, (128, 128)): ("fp4_g128", "fp4_g128"),
    (4, (32, 32)): ("fp4_g32", "mxfp4"),
}
_TILES = {bits: [tile for own, tile in _FORMATS if own == bits] for bits in (8, 4)}
_WITH_BYTE_SCALES = ("mxfp8_e4m3", "mxfp4")


class Operand(NamedTuple):
    """A pair whose shapes have been checked. No value has been read yet."""

    name: str
    data: Tensor
    scales: Tensor
    shape: tuple[int, ...]  # [..., rows, K], in elements
    tile: Tile
    pairs_rows: bool  # True for MN-major FP4, in which a byte holds one column of two rows.


def operands(
    a: Pair, b: Pair, recipe: Recipe | None, tile_a: Tile | None, tile_b: Tile | None
) -> tuple[Operand, Operand]:
    if recipe is not None:
        if tile_a or tile_b:
            raise ValueError("give either recipe, or recipe_a and recipe_b")
        if len(recipe) != 3:
            raise ValueError(f"recipe is {recipe}, but must be (a's rows, b's rows, columns)")
        tile_a, tile_b = (recipe[0], recipe[2]), (recipe[1], recipe[2])
    return _operand("a", a, tile_a), _operand("b", b, tile_b)


def transposed(name: str, pair: Pair) -> Pair:
    data, scales = _checked(name, pair)
    return data.mT, scales.mT


def weights(b: Operand) -> QuantizedTensor:
    """Returns `b` prepared, if the cache can keep it, and otherwise in the public layout."""
    return prepared(b.data, b.scales, ("deep_gemm", b.tile), lambda: quantized(b))


def quantized(operand: Operand, padded: bool = False, used: int | None = None) -> QuantizedTensor:
    """Wraps an operand. If it is `padded`, its scales may hold anything in rows that are unused.

    If only the first `used` rows of each matrix will be read, only their scales are converted.
    """
    name, data, scales, shape, tile, _ = operand
    format = _FORMATS[_BITS[data.dtype], tile][0 if scales.dtype in _FLOAT_SCALES else 1]
    if format != "fp8_b128":
        scales = _scales.repeat_rows(scales, tile[0], shape[-2])
    blocks, wants_bytes = ceil_div(shape[-1], tile[1]), format in _WITH_BYTE_SCALES
    title = None if padded else f"{name}'s scales, for FP8 in groups of 32,"
    is_ready = scales.dtype == (torch.uint8 if wants_bytes else torch.float32)
    if used is None or format == "fp8_b128" or (is_ready and scales.is_contiguous()):
        scales = _converted(scales, blocks, wants_bytes, title)
    else:
        first = _converted(scales[..., :used, :], blocks, wants_bytes, title)
        scales = first.new_empty(*shape[:-1], blocks)
        scales[..., :used, :] = first
    return wrap(format, _codes(operand), scales, shape)


def quantized_rows(a: Operand, rows: Tensor) -> QuantizedTensor:
    """Gathers some rows of a matrix, so that no time goes to converting the others."""
    scales = a.scales.view(torch.uint8) if a.scales.dtype == torch.float8_e8m0fnu else a.scales
    scales = scales.index_select(0, rows if a.tile[0] == 1 else rows // a.tile[0])
    data = _codes(a).index_select(0, rows).view(a.data.dtype)
    shape = rows.shape[0], a.shape[1]
    return quantized(Operand(a.name, data, scales, shape, (1, a.tile[1]), False), padded=True)


def _codes(operand: Operand) -> Tensor:
    codes = operand.data.view(torch.uint8)
    return transpose_packed_fp4(codes.mT) if operand.pairs_rows else codes


def _converted(scales: Tensor, blocks: int, wants_bytes: bool, title: str | None) -> Tensor:
    if scales.dtype in _FLOAT_SCALES:
        scales = scales if scales.dtype == torch.float32 else scales.float()
        return _scales.to_bytes(scales, title) if wants_bytes else scales
    # PyTorch's cast from E8M0 is one operation, but Inductor cannot compile it.
    dtype = torch.uint8 if wants_bytes or is_traced(scales) else torch.float8_e8m0fnu
    scales = from_words(scales, dtype) if scales.dtype == torch.int32 else scales.view(dtype)
    if scales.shape[-1] != blocks:
        scales = scales[..., :blocks]
    if wants_bytes:
        return scales
    return scale_values(scales, FORMATS["mxfp4"]) if dtype == torch.uint8 else scales.float()


def _checked(name: str, pair: Pair) -> Pair:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} is a {type(pair).__name__}, but must be a (data, scales) pair")
    data, scales = pair
    check_tensor(f"{name}'s data", data, _DATA_DTYPES)
    check_tensor(f"{name}'s scales", scales, _SCALE_DTYPES)
    if data.ndim < 2 or scales.ndim < 2:
        raise ValueError(
            f"{name}'s data and scales have shapes {list(data.shape)} and {list(scales.shape)}, "
            "but each must have two or more axes"
        )
    return data, scales


def _operand(name: str, pair: Pair, tile: Tile | None) -> Operand:
    data, scales = _checked(name, pair)
    bits, is_packed = _BITS[data.dtype], scales.dtype == torch.int32
    tiles = _TILES[bits]
    if tile is not None:
        if tuple(tile) not in tiles:
            raise ValueError(f"FP{bits} scales cover {tile}, but must cover one of {tiles}")
        tiles = [(tile[0], tile[1])]
    if is_packed:
        # Packing gives every row its own scales. It also hides their number, so the shape cannot
        # tell groups of 32 from the default.
        tiles = [(1, tiles[0][1])]

    *stack, height, width = data.shape
    readings = [(height, width * 8 // bits, False)]
    if bits == 4 and data.stride(-2) == 1 and data.stride(-1) != 1:
        readings.insert(0, (2 * height, width, True))
    fitting = []
    for rows, columns, pairs_rows in readings:
        for own in tiles:
            blocks = ceil_div(columns, own[1] * (4 if is_packed else 1))
            fitting.append([*stack, ceil_div(rows, own[0]), blocks])
            if list(scales.shape) == fitting[-1]:
                return Operand(name, data, scales, (*stack, rows, columns), own, pairs_rows)
    choices = " or ".join(dict.fromkeys(map(str, fitting)))
    hint = "; packed scales for groups of 32 need a recipe" if is_packed and tile is None else ""
    found = list(scales.shape)
    raise ValueError(f"{name}'s scales have shape {found}, but must be {choices}{hint}")
