"""Which formats the kernels serve, and which main loop and tile each GEMM gets.

A GEMM is x [M, K] by weights [N, K]. The tiles were chosen by reading compiled code, and have not
been timed on a GPU.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ...formats import E2M1, E2M3, E3M2, E4M3, E5M2, INT4, INT8, Format
from ..gpus import GpuTarget

Mainloop = Literal["bf16", "fp8", "block_scaled"]
Grouping = Literal["none", "ends", "counts"]

# The elements that the kernels are tested on, by scale type, block rows and block columns.
_SUPPORTED = {
    ("e8m0", 1, 32): (E2M1, E2M3, E3M2, E4M3, E5M2, INT8),
    ("e4m3", 1, 16): (E2M1,),
    ("float32", 1, 32): (E2M1, INT4, INT8),
    ("float32", 1, 128): (E2M1, E4M3),
    ("float32", 128, 128): (E4M3,),
}
# The elements that `tl.dot_scaled` takes, with Triton's names for them.
_DOT_SCALED_TYPES = {E2M1: "e2m1", E4M3: "e4m3", E5M2: "e5m2"}


def supports(format: Format) -> bool:
    """Whether the codec and GEMM kernels handle `format`, both as weights and as activations."""
    return format.element in _SUPPORTED.get((format.scale, format.block_rows, format.block), ())


class Problem(NamedTuple):
    """What the choice of a tile depends on."""

    target: GpuTarget
    mainloop: Mainloop
    w_format: Format
    terms: int
    grouped: bool
    max_m: int  # The most rows that one group can have.
    n: int
    k: int


@dataclass(frozen=True)
class Tile:
    block_m: int
    small_m: int  # Takes the place of block_m where a group has at most this many rows left.
    block_n: int
    block_k: int
    warps: int
    stages: int
    split_k: int = 1


@dataclass(frozen=True)
class Plan:
    """The compile-time constants of a GEMM kernel."""

    mainloop: Mainloop
    tile: Tile
    k: int
    w_format: Format  # The weights' stored format. fp4_g32 with power-of-two scales is mxfp4.
    halves: bool  # Whether the weights' 4- or 6-bit codes are reordered for the MMA (layout.py).
    x_format: Format | None  # None for float activations.
    terms: int  # How many bfloat16 values sum to one activation: 2 for float16, 3 for float32.
    grouping: Grouping
    group_slots: int  # In a grouped GEMM, the group count padded to a power of two.
    has_bias: bool
    gathers: bool
    scatters: bool
    use_ptx: bool

    @property
    def steps(self) -> int:
        """The main loop's iterations in each split of K."""
        return -(-self.k // self.tile.block_k) // self.tile.split_k

    @property
    def even_k(self) -> bool:
        return self.k % self.tile.block_k == 0

    @property
    def w_row_length(self) -> int:
        return self.w_format.codes_shape((self.k,))[0]

    @property
    def x_row_length(self) -> int:
        return self.x_format.codes_shape((self.k,))[0] if self.x_format else self.k

    @property
    def w_type(self) -> str:
        return _DOT_SCALED_TYPES[self.w_format.element]

    @property
    def x_type(self) -> str:
        assert self.x_format is not None
        return _DOT_SCALED_TYPES[self.x_format.element]


# A GEMM gets the first tile of its main loop with block_m >= max_m, or else the last.
_TILES: dict[Mainloop, list[Tile]] = {
    "bf16": [
        Tile(block_m=16, small_m=16, block_n=64, block_k=128, warps=4, stages=4),
        Tile(block_m=64, small_m=16, block_n=64, block_k=128, warps=4, stages=3),
        Tile(block_m=128, small_m=128, block_n=128, block_k=64, warps=8, stages=3),
    ],
    "fp8": [
        Tile(block_m=16, small_m=16, block_n=64, block_k=128, warps=4, stages=5),
        Tile(block_m=64, small_m=16, block_n=64, block_k=128, warps=4, stages=4),
    ],
    "block_scaled": [
        Tile(block_m=16, small_m=16, block_n=128, block_k=256, warps=4, stages=3),
        Tile(block_m=64, small_m=64, block_n=128, block_k=128, warps=4, stages=4),
        Tile(block_m=128, small_m=128, block_n=128, block_k=128, warps=8, stages=3),
    ],
}


def choose_mainloop(
    target: GpuTarget, x: Format | None, w: Format, halves: bool, k: int
) -> Mainloop:
    if x is None or x.block_rows > 1:
        return "bf16"
    are_mx = all(
        (f.scale, f.block) == ("e8m0", 32) and f.element in _DOT_SCALED_TYPES for f in (x, w)
    )
    # FP4 loads do not mask a block's padding, so the other operand's padding must load as zero.
    padding_cancels = k % 32 == 0 or 8 in (x.element.bits, w.element.bits)
    if target.has_block_scales and are_mx and padding_cancels and not halves:
        return "block_scaled"
    # MXFP8 activations stay on the bf16 loop: scaling every 32 columns takes more instructions.
    if target.has_fp8 and x.name == "fp8_g128" and w.element in (E2M1, E4M3) and w.block >= 32:
        return "fp8"
    return "bf16"


def choose_tile(problem: Problem) -> Tile:
    tiles, has_float_scales = _TILES[problem.mainloop], problem.w_format.scale == "float32"
    if problem.grouped or problem.terms > 1 or has_float_scales:
        # Groups seldom reach max_m rows. Split activations and float32 scales need more registers.
        tiles = [tile for tile in tiles if tile.block_m <= 64]
    tile = next((tile for tile in tiles if tile.block_m >= problem.max_m), tiles[-1])
    if not problem.grouped:
        tile = replace(tile, small_m=tile.block_m)
    if problem.mainloop == "bf16":
        block_k = min(tile.block_k, 128 if problem.terms == 1 else 64)
        block_k = min(block_k, problem.w_format.block) if has_float_scales else block_k
        tile = replace(tile, block_k=block_k)
    if not problem.target.capability or problem.target.shared_bytes < 128 << 10:
        tile = replace(tile, stages=2)
    return replace(tile, split_k=_choose_split_k(problem, tile))


def _choose_split_k(problem: Problem, tile: Tile) -> int:
    """Returns the largest split of K with at most 4 programs per SM and at least 4 steps each."""
    if problem.grouped:
        return 1
    programs = -(-problem.max_m // tile.block_m) * -(-problem.n // tile.block_n)
    steps, split_k = -(-problem.k // tile.block_k), 1
    for more in (2, 4, 8):
        if programs * more <= 4 * problem.target.sms and steps % more == 0 and steps >= 4 * more:
            split_k = more
    return split_k


def candidates(problem: Problem) -> list[Tile]:
    """Returns the tiles that autotuning times: the default tile first, then variations of it."""
    tile = choose_tile(problem)
    shapes = [(128, 4), (128, 8)] + [(64, 4)] * (problem.mainloop != "block_scaled")
    others = [
        replace(tile, block_n=block_n, warps=warps, stages=stages, split_k=split_k)
        for block_n, warps in shapes
        for stages in (2, 3, 5)
        for split_k in sorted({tile.split_k, max(tile.split_k // 2, 1)})
    ]
    return [tile, *(other for other in others if other != tile)]
