"""Everything about a product that is fixed when its kernel is compiled."""

from dataclasses import dataclass
from typing import Literal

from ...formats import E2M1, E4M3, E5M2, Format

Path = Literal["wide", "fp8", "block_scaled"]
Grouping = Literal["none", "ends", "counts"]

# The elements that the block-scaled instruction takes, by Triton's names.
BLOCK_SCALED_TYPES = {E2M1: "e2m1", E4M3: "e4m3", E5M2: "e5m2"}


@dataclass(frozen=True)
class Tile:
    rows: int  # of x
    few_rows: int  # the height that serves where a group has no more rows than this
    columns: int  # rows of the weights
    step: int  # of K
    warps: int
    stages: int
    splits: int = 1  # of K, among programs


@dataclass(frozen=True)
class Plan:
    path: Path
    tile: Tile
    depth: int  # K
    format: Format  # of the weights, as they are stored
    halves: bool  # see layout.py
    x_format: Format | None  # None for floats
    terms: int  # how many bfloat16 values add up to one of x's floats
    grouping: Grouping
    group_slots: int  # with ends: the groups, rounded up to a power of two
    has_bias: bool
    gathers: bool
    scatters: bool
    use_ptx: bool

    @property
    def steps(self) -> int:
        """For each split."""
        return -(-self.depth // self.tile.step) // self.tile.splits

    @property
    def whole_steps(self) -> bool:
        return self.depth % self.tile.step == 0

    @property
    def w_row_length(self) -> int:
        return self.format.codes_shape((self.depth,))[0]

    @property
    def x_row_length(self) -> int:
        return self.x_format.codes_shape((self.depth,))[0] if self.x_format else self.depth

    @property
    def w_type(self) -> str:
        return BLOCK_SCALED_TYPES[self.format.element]

    @property
    def x_type(self) -> str:
        assert self.x_format is not None
        return BLOCK_SCALED_TYPES[self.x_format.element]
