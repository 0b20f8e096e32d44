"""Which formats the kernels serve, and which main loop and tile each GEMM gets.

A GEMM is x [M, K] by weights [N, K]. Hopper's tiles were chosen by timing an H100. The others were
chosen by reading compiled code, and have not been timed.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ...formats import E2M1, E2M3, E3M2, E4M3, E5M2, INT4, INT8, Format
from ...numerics.gates import GateFormula
from ..gpus import GpuTarget
from .orders import Order

Mainloop = Literal["bf16", "fp8", "folded", "block_scaled"]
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
_SPLIT_BYTES = 64 << 20  # The most memory for the partial sums of a split K.


def supports(format: Format) -> bool:
    """Whether the codec and GEMM kernels handle `format`, both as weights and as activations."""
    return format.element in _SUPPORTED.get((format.scale, format.block_rows, format.block), ())


class Problem(NamedTuple):
    """What the choice of a tile depends on."""

    target: GpuTarget
    mainloop: Mainloop
    w_format: Format
    order: Order
    terms: int
    grouping: Grouping
    groups: int
    m: int  # The rows of all the groups together.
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
    small_stages: int  # The stages of a tile of 16 rows, whose activations take less memory.
    max_registers: int | None = None
    split_k: int = 1


@dataclass(frozen=True)
class Plan:
    """The compile-time constants of a GEMM kernel. Sizes and the split of K are not among them."""

    mainloop: Mainloop
    tile: Tile
    k_unit: int  # A number that divides K.
    w_format: Format  # The weights' stored format. fp4_g32 with power-of-two scales is mxfp4.
    order: Order
    slabs: bool
    x_format: Format | None  # None for float activations.
    terms: int  # How many bfloat16 values sum to one activation: 2 for float16, 3 for float32.
    grouping: Grouping
    group_slots: int  # In a grouped GEMM, the group count padded to a power of two.
    has_bias: bool
    gate: GateFormula | None
    gathers: bool
    scatters: bool
    use_ptx: bool
    is_hopper: bool

    @property
    def even_k(self) -> bool:
        return self.k_unit % self.tile.block_k == 0

    @property
    def is_gated(self) -> bool:
        return self.gate is not None and self.gate.is_gated

    @property
    def tile_columns(self) -> int:
        """A tile's columns of the output. A gate makes one from two rows of the weights."""
        return self.tile.block_n // 2 if self.is_gated else self.tile.block_n

    @property
    def w_type(self) -> str:
        return _DOT_SCALED_TYPES[self.w_format.element]

    @property
    def x_type(self) -> str:
        assert self.x_format is not None
        return _DOT_SCALED_TYPES[self.x_format.element]


def _tile(block_m: int, block_n: int, block_k: int, warps: int, stages: int) -> Tile:
    return Tile(block_m, block_m, block_n, block_k, warps, stages, stages)


# A GEMM gets the first tile of its main loop with block_m >= max_m, or else the last.
_FP8_TILES = [
    _tile(16, 64, 128, warps=4, stages=5),
    _tile(32, 64, 128, warps=4, stages=4),
    _tile(64, 64, 128, warps=4, stages=4),
]
_TILES: dict[Mainloop, list[Tile]] = {
    "bf16": [
        _tile(16, 64, 128, warps=4, stages=4),
        _tile(32, 64, 128, warps=4, stages=3),
        _tile(64, 64, 128, warps=4, stages=3),
        _tile(128, 128, 64, warps=8, stages=3),
    ],
    "fp8": _FP8_TILES,
    "folded": _FP8_TILES,
    "block_scaled": [
        _tile(16, 128, 256, warps=4, stages=3),
        _tile(64, 128, 128, warps=4, stages=4),
        _tile(128, 128, 128, warps=8, stages=3),
    ],
}


def choose_mainloop(
    target: GpuTarget, x: Format | None, w: Format, order: Order, k: int
) -> Mainloop:
    if x is None or x.block_rows > 1:
        return "bf16"
    are_mx = all(
        (f.scale, f.block) == ("e8m0", 32) and f.element in _DOT_SCALED_TYPES for f in (x, w)
    )
    # FP4 loads do not mask a block's padding, so the other operand's padding must load as zero.
    padding_cancels = k % 32 == 0 or 8 in (x.element.bits, w.element.bits)
    if target.has_block_scales and are_mx and padding_cancels and order == "public":
        return "block_scaled"
    # MXFP8 activations stay on the bf16 loop: scaling every 32 columns takes more instructions.
    if target.has_fp8 and x.name == "fp8_g128" and w.element in (E2M1, E4M3) and w.block >= 32:
        return "folded" if order == "fragments" else "fp8"
    return "bf16"


def choose_tile(problem: Problem) -> Tile:
    tiles, has_float_scales = _TILES[problem.mainloop], problem.w_format.scale == "float32"
    is_grouped, target = problem.grouping != "none", problem.target
    if is_grouped or problem.terms > 1 or has_float_scales:
        # Groups seldom reach max_m rows. Split activations and float32 scales need more registers.
        tiles = [tile for tile in tiles if tile.block_m <= 64]
    tile = next((tile for tile in tiles if tile.block_m >= problem.max_m), tiles[-1])
    if is_grouped and problem.mainloop != "block_scaled":
        tile = replace(tile, small_m=16, small_stages=tiles[0].stages)
    if problem.mainloop == "bf16":
        block_k = min(tile.block_k, 128 if problem.terms == 1 else 64)
        block_k = min(block_k, problem.w_format.block) if has_float_scales else block_k
        tile = replace(tile, block_k=block_k)
    if target.capability == 90:
        tile = _fit_to_hopper(problem, tile)
    if not target.capability or target.shared_bytes < 128 << 10:
        tile = replace(tile, stages=2, small_stages=2)
    return replace(tile, split_k=_choose_split_k(problem, tile))


def _fit_to_hopper(problem: Problem, tile: Tile) -> Tile:
    """Short groups wait on memory and need many blocks. Long ones need few instructions.

    A wide tile has 128 rows of the weights, and so halves the loop's own cost and the reads of
    activations. Two such blocks share an SM, and one decodes while the other multiplies.
    """
    is_masked = problem.grouping == "counts"  # Only the device knows how long these groups are.
    is_long = tile.block_m > 32 and problem.m > 16 * problem.groups and not is_masked
    is_fragments = problem.order == "fragments" and problem.terms == 1
    if tile.block_m == 128 and problem.mainloop == "bf16":
        # Longer decoders gain more from a third block than from a wide tile.
        return replace(tile, block_n=128 if is_fragments else 64, warps=4)
    is_fp4, is_g128 = problem.w_format.element.bits == 4, problem.w_format.block == 128
    is_reordered = problem.order != "public"
    if problem.mainloop == "fp8" and is_fp4 and not is_reordered and tile.block_m > 16:
        # Unprepared FP4 was timed fastest in the narrow tile, mostly with only three stages.
        return tile if is_g128 and tile.block_m == 64 else replace(tile, stages=3, small_stages=3)
    wide = replace(tile, block_n=128)
    if problem.mainloop != "bf16" and (is_g128 or is_reordered):
        fills_device = _programs(problem, wide) >= 1.5 * problem.target.sms
        if fills_device or is_long or (is_masked and tile.block_m > 32):
            if is_fp4 and tile.block_m == 16:
                return replace(wide, stages=4, small_stages=4)
            # With fewer rows a third block would fit, and groups would load the SMs unevenly.
            block_m = tile.block_m if problem.grouping == "none" else 64
            return replace(wide, block_m=block_m, stages=4, small_stages=5 if is_fp4 else 4)
    elif is_long:
        return wide if is_fragments else tile
    # Four blocks share an SM if each takes 128 registers and 56 KiB, in its taller tile too.
    if not (is_masked and is_fragments):
        tile = replace(tile, block_m=min(tile.block_m, 32))
    stages, small_stages = (_choose_stages(problem, tile, rows) for rows in (tile.block_m, 16))
    return replace(tile, stages=stages, small_stages=small_stages, max_registers=128)


def _choose_stages(problem: Problem, tile: Tile, rows: int) -> int:
    """Returns the stages that fit in a quarter of an SM, up to 12 KiB of weights in flight."""
    weights = tile.block_n * tile.block_k * problem.w_format.element.bits // 8
    x_bytes = 1 if problem.mainloop != "bf16" else 4 if problem.terms == 3 else 2
    activations = rows * tile.block_k * x_bytes
    # Activations have one buffer more than weights, or else one for their bfloat16 terms.
    extra = activations if problem.terms == 1 else problem.terms * rows * tile.block_k * 2
    fit = ((56 << 10) - extra) // (weights + activations + 1536)  # Scales take up to 1,536 bytes.
    wanted = 1 + -(-(12 << 10) // weights)  # One more buffer is being multiplied.
    return 1 + max(min(fit, wanted, 8), 1)


def _programs(problem: Problem, tile: Tile) -> int:
    """Estimates the programs that have rows. Masked groups are taken to be short."""
    row_tiles = min(problem.groups, problem.m)
    if problem.grouping != "counts":
        row_tiles = max(row_tiles, -(-problem.m // tile.block_m))
    return row_tiles * -(-problem.n // tile.block_n)


def _choose_split_k(problem: Problem, tile: Tile) -> int:
    """Returns the largest split of K with at most 2 programs per SM and at least 2 steps each."""
    steps, room = -(-problem.k // tile.block_k), 2 * problem.target.sms // _programs(problem, tile)
    most = min(room, steps // 2, _SPLIT_BYTES // (4 * problem.m * problem.n))
    return next((split_k for split_k in (8, 4, 2) if split_k <= most), 1)


def candidates(problem: Problem) -> list[Tile]:
    """Returns the tiles that autotuning times: the default tile first, then variations of it."""
    tile = choose_tile(problem)
    uncapped = replace(tile, max_registers=None)
    shapes = [(128, 4), (128, 8)] + [(64, 4)] * (problem.mainloop != "block_scaled")
    others = [
        replace(uncapped, block_n=n, warps=warps, stages=stages, small_stages=stages, split_k=split)
        for n, warps in shapes
        for stages in (2, 3, 5)
        for split in sorted({tile.split_k, max(tile.split_k // 2, 1)})
    ]
    return [tile, *(other for other in others if other != tile)]
