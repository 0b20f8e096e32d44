"""Which path and tile a product gets. The table follows compiled code, not timings on a GPU."""

import dataclasses
from typing import NamedTuple

from ...formats import E2M1, E4M3, Format
from ..gpus import Target
from .plan import BLOCK_SCALED_TYPES, Path, Tile


class Problem(NamedTuple):
    target: Target
    path: Path
    format: Format
    terms: int
    grouped: bool
    most_rows: int  # that one group can have
    columns: int
    depth: int


# By path, the first tile that holds the most rows that a group can have, or else the last.
_TILES: dict[Path, list[Tile]] = {
    "wide": [
        Tile(rows=16, few_rows=16, columns=64, step=128, warps=4, stages=4),
        Tile(rows=64, few_rows=16, columns=64, step=128, warps=4, stages=3),
        Tile(rows=128, few_rows=128, columns=128, step=64, warps=8, stages=3),
    ],
    "fp8": [
        Tile(rows=16, few_rows=16, columns=64, step=128, warps=4, stages=5),
        Tile(rows=64, few_rows=16, columns=64, step=128, warps=4, stages=4),
    ],
    "block_scaled": [
        Tile(rows=16, few_rows=16, columns=128, step=256, warps=4, stages=3),
        Tile(rows=64, few_rows=64, columns=128, step=128, warps=4, stages=4),
        Tile(rows=128, few_rows=128, columns=128, step=128, warps=8, stages=3),
    ],
}


def choose_path(target: Target, x: Format | None, w: Format, halves: bool, depth: int) -> Path:
    if x is None or x.block_rows > 1:
        return "wide"
    scaled_types = all(f.scale == "e8m0" and f.element in BLOCK_SCALED_TYPES for f in (x, w))
    # Two FP4 operands could both hold something in their padding, which masks do not clear.
    padding_cancels = depth % 32 == 0 or 8 in (x.element.bits, w.element.bits)
    if target.has_block_scales and scaled_types and padding_cancels and not halves:
        return "block_scaled"
    # With MXFP8 activations, scaling each block's sums takes more instructions than widening does.
    if target.has_fp8 and x.name == "fp8_g128" and w.element in (E2M1, E4M3) and w.block >= 32:
        return "fp8"
    return "wide"


def choose_tile(problem: Problem) -> Tile:
    tiles = _TILES[problem.path]
    if problem.grouped or problem.terms > 1 or problem.format.scale == "float32":
        # A group is seldom as tall as it might be, and the others keep more in registers.
        tiles = [tile for tile in tiles if tile.rows <= 64]
    tile = next((tile for tile in tiles if tile.rows >= problem.most_rows), tiles[-1])
    if not problem.grouped:
        tile = dataclasses.replace(tile, few_rows=tile.rows)
    if problem.path == "wide":
        step = min(tile.step, 128 if problem.terms == 1 else 64)
        step = min(step, problem.format.block) if problem.format.scale == "float32" else step
        tile = dataclasses.replace(tile, step=step)
    if not problem.target.capability or problem.target.shared_bytes < 128 << 10:
        tile = dataclasses.replace(tile, stages=2)
    return dataclasses.replace(tile, splits=_choose_splits(problem, tile))


def _choose_splits(problem: Problem, tile: Tile) -> int:
    """Splits K until each processor has four programs' loads in flight, of four steps or more."""
    if problem.grouped:
        return 1
    programs = -(-problem.most_rows // tile.rows) * -(-problem.columns // tile.columns)
    steps, splits = -(-problem.depth // tile.step), 1
    while (
        programs * splits * 2 <= 4 * problem.target.processors
        and steps % (2 * splits) == 0
        and steps // (2 * splits) >= 4
        and splits < 8
    ):
        splits *= 2
    return splits


def candidates(problem: Problem) -> list[Tile]:
    """What autotuning tries: the table's choice, then its neighbours."""
    tile = choose_tile(problem)
    shapes = [(128, 4), (128, 8)] + [(64, 4)] * (problem.path != "block_scaled")
    others = [
        dataclasses.replace(tile, columns=columns, warps=warps, stages=stages, splits=splits)
        for columns, warps in shapes
        for stages in (2, 3, 5)
        for splits in sorted({tile.splits, max(tile.splits // 2, 1)})
    ]
    return [tile, *(other for other in others if other != tile)]
