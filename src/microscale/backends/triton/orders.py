"""Reorders 4-bit and 6-bit codes, so that a thread loads just what the MMA needs from it.

`halves` works in groups of 32:

  4 bits  Byte j of each 16 holds element j in its low nibble, and element j + 16 in its high one.
  6 bits  A row holds the low four bits of its codes as above, and then the top two bits: byte j
          of each 8 holds them for elements j, j + 8, j + 16 and j + 24, from its low end.

The other two work in groups of 64, of which word j holds elements 2j and 2j + 1 of each 16.

`fragments` is for MXFP4. A word's magnitudes are the low three bits of its nibbles, in order. The
signs of the first four are bit 7 of its bytes, and those of the others are bit 3.

`pairs` is for MXFP6. A word has the low four bits of the even elements in its low half, and of the
odd ones in its high half. After a row's words come two bytes for each word, with the top two bits
of its even and of its odd elements: see `_top_places`.
"""

from typing import Literal

import torch
from torch import Tensor

from ...formats import Element
from ...numerics.elements import regroup

Order = Literal["public", "halves", "fragments", "pairs"]


def reorder(order: Order, element: Element, packed: Tensor) -> Tensor:
    """Converts bytes [rows, length] from the public order to another, of the same length."""
    if order == "halves":
        return _to_halves(packed, element.bits)
    return _to_fragments(packed) if order == "fragments" else _to_pairs(packed, element)


def restore(order: Order, element: Element, packed: Tensor) -> Tensor:
    if order == "halves":
        return _from_halves(packed, element.bits)
    return _from_fragments(packed) if order == "fragments" else _from_pairs(packed, element)


def _to_fragments(packed: Tensor) -> Tensor:
    pairs = packed.reshape(len(packed), -1, 4, 8).mT  # A byte is a pair, and a word has four.
    signs = torch.stack([pairs << 4, pairs], -1).flatten(-2) & 0x80
    return (pairs & 0x77 | signs[..., :4] | signs[..., 4:] >> 4).flatten(1)


def _from_fragments(packed: Tensor) -> Tensor:
    words = packed.reshape(len(packed), -1, 8, 4)
    signs = torch.cat([words, words << 4], -1) & 0x80
    return (words & 0x77 | signs[..., ::2] >> 4 | signs[..., 1::2]).mT.flatten(1)


def _transpose_blocks(fields: Tensor, rows: int) -> Tensor:
    """Reorders every 32 consecutive values of a row by transposing them as [rows, 32 // rows]."""
    return fields.reshape(len(fields), -1, rows, 32 // rows).mT.flatten(1)


def _to_halves(packed: Tensor, bits: int) -> Tensor:
    codes = regroup(packed, 8, bits)
    planes = [regroup(_transpose_blocks(codes & 15, 2), 4, 8)]
    if bits == 6:
        planes.append(regroup(_transpose_blocks(codes >> 4, 4), 2, 8))
    return torch.cat(planes, dim=1)


def _from_halves(planes: Tensor, bits: int) -> Tensor:
    low_bytes = planes.shape[1] * 4 // bits
    codes = _transpose_blocks(regroup(planes[:, :low_bytes], 8, 4), 16)
    if bits == 6:
        codes |= _transpose_blocks(regroup(planes[:, low_bytes:], 8, 2), 8) << 4
    return regroup(codes, bits, 8)


def _top_places(element: Element, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the bits of a byte that hold its four elements' signs, and their next bits.

    Repeat the byte to fill a bfloat16, and one shift to the left puts both bits in their places.
    """
    index = torch.arange(4, dtype=torch.uint8, device=device)
    shifts = 2 * index if element.mantissa_bits == 3 else index + (index & 2)
    return 7 - shifts, (19 - element.mantissa_bits - shifts) % 8


def _to_pairs(packed: Tensor, element: Element) -> Tensor:
    codes = regroup(packed, 8, 6).view(len(packed), -1, 4, 16).mT
    signs, nexts = _top_places(element, packed.device)
    tops = (codes >> 5 << signs | (codes >> 4 & 1) << nexts).sum(-1, dtype=torch.uint8)
    return torch.cat([regroup(codes.flatten(1) & 15, 4, 8), tops.flatten(1)], 1)


def _from_pairs(planes: Tensor, element: Element) -> Tensor:
    lows, tops = planes.tensor_split([planes.shape[1] * 2 // 3], 1)
    signs, nexts = _top_places(element, planes.device)
    tops = (tops[..., None] >> signs & 1) << 5 | (tops[..., None] >> nexts & 1) << 4
    codes = regroup(lows, 8, 4) | tops.flatten(1)
    return regroup(codes.view(len(planes), -1, 16, 4).mT.flatten(1), 6, 8)
