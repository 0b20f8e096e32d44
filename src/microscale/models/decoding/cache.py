"""The lean decoder's keys and values, and where a call's tokens go among them."""

from typing import NamedTuple

import torch
from torch import Tensor

from .network import Network

TILE = 16  # see csrc/core/kernels.h
_SPARE_POSITIONS = 128


class Tokens(NamedTuple):
    """One call's rows. A sequence's rows are together and in order."""

    slots: Tensor
    positions: Tensor
    rotations: Tensor  # [rows, head size]: cosines, then sines
    runs: list[tuple[int, int, int]] | None  # (slot, first position, rows); None if each has one
    longest: int  # no token sees a position from here on


class Cache:
    """For each layer, keys and values of [slots, heads, capacity, size].

    The native kernels order each tile of keys their own way, so only whole tiles are copied.
    """

    def __init__(self, network: Network, slots: int, is_native: bool) -> None:
        self._network, self.slots, self.capacity = network, slots, 0
        self._size = whole_tiles(network.head_size) if is_native else network.head_size
        # PyTorch's attention multiplies what it masks by zero, so that must not be NaN.
        self._allocate = torch.empty if is_native else torch.zeros
        self.layers = [self._new(0) for _ in network.layers]
        self.lengths = [0] * slots

    def _new(self, capacity: int) -> Tensor:
        shape = (2, self.slots, self._network.key_heads, capacity, self._size)
        return self._allocate(shape, dtype=self._network.dtype, device=self._network.device)

    def reserve(self, positions: int) -> bool:
        """Returns whether the tensors are new ones."""
        if positions <= self.capacity:
            return False
        self.capacity = whole_tiles(max(positions + _SPARE_POSITIONS, 3 * self.capacity // 2))
        used = whole_tiles(max(self.lengths))
        for index, old in enumerate(self.layers):
            self.layers[index] = self._new(self.capacity)
            self.layers[index][:, :, :, :used] = old[:, :, :, :used]
        return True

    def copy(self, source: int, targets: list[int]) -> None:
        used = whole_tiles(self.lengths[source])
        for layer in self.layers:
            layer[:, targets, :, :used] = layer[:, source, None, :, :used].clone()
        for target in targets:
            self.lengths[target] = self.lengths[source]


def whole_tiles(count: int) -> int:
    return -(-count // TILE) * TILE


class Rotations:
    """The model's own cosines and sines, whatever its scaling, as a table by position."""

    def __init__(self, network: Network) -> None:
        self._network, self._length = network, 0
        rope = network.config.rope_parameters
        # LongRoPE changes its frequencies once a sequence is longer than this.
        self._switch = (
            rope["original_max_position_embeddings"] if rope["rope_type"] == "longrope" else None
        )
        self._table = torch.empty(0)

    def rows(self, positions: list[int], reaches: list[int]) -> list[int]:
        """`reaches` are the lengths of the tokens' sequences. Makes sure that `table` has these."""
        if max(reaches) > self._length:
            config = self._network.config
            self._length = min(max(2 * max(reaches), 1024), config.max_position_embeddings)
            lengths = [self._length] + ([] if self._switch is None else [self._switch])
            self._table = torch.cat([self._compute(length) for length in lengths])
        if self._switch is None:
            return positions
        pairs = zip(positions, reaches, strict=True)
        return [position + self._length * (reach <= self._switch) for position, reach in pairs]

    def differ(self, length: int, other: int) -> bool:
        """Whether sequences of these lengths turn the same position differently."""
        return self._switch is not None and (length > self._switch) != (other > self._switch)

    def __getitem__(self, rows: Tensor) -> Tensor:
        return self._table.index_select(0, rows)

    def _compute(self, length: int) -> Tensor:
        positions = torch.arange(length, device=self._network.device)[None]
        parts = self._network.rotary(positions.float(), positions)
        return torch.cat([part[0, :, : self._network.head_size // 2] for part in parts], 1)
