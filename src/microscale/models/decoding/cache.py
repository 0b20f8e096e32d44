"""The lean decoder's keys and values, and where a call's tokens go among them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...torch_private import with_own_buffers
from .network import Network
from .rope import fixed_length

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
    """The model's own cosines and sines, whatever its scaling."""

    def __init__(self, network: Network) -> None:
        self._network, self._fixed = network, fixed_length(network.rotary.config)
        self._table = torch.empty(0)  # by position, for sequences up to the fixed length

    def __call__(self, positions: Tensor, reaches: list[int]) -> Tensor:
        """`reaches` are the lengths of the tokens' sequences."""
        longest = max(reaches)
        if min(longest, self._fixed) > len(self._table):
            length = int(min(max(2 * longest, 1024), self._fixed))
            self._table = self._compute(torch.arange(length, device=positions.device), length)
        if longest <= self._fixed:
            return self._table.index_select(0, positions)
        result = self._table.new_empty(len(positions), self._table.shape[1])
        lengths = list(map(self._scaled_for, reaches))
        for length in set(lengths):
            rows = [row for row, own in enumerate(lengths) if own == length]
            result[rows] = self._compute(positions[rows], length)
        return result

    def differ(self, length: int, other: int) -> bool:
        """Whether sequences of these lengths turn the same position differently."""
        return self._scaled_for(length) != self._scaled_for(other)

    def _scaled_for(self, length: int) -> int:
        """The shortest length that has the same frequencies as this one."""
        if length <= self._fixed:
            return 1
        return length if self._network.rotary.rope_type == "dynamic" else int(self._fixed) + 1

    def _compute(self, positions: Tensor, length: int) -> Tensor:
        """With the frequencies of a sequence that is `length` long."""
        rotary, last = self._network.rotary, positions.new_full((1, 1), length - 1)
        if self._fixed < math.inf:
            # The module keeps its last frequencies as state, and other threads may be using it.
            rotary = with_own_buffers(rotary)
            rotary(last.float(), 0 * last)  # a short sequence resets dynamic NTK
        ids = torch.cat([positions[None], last], 1)
        parts = rotary(ids.float(), ids)
        return torch.cat([part[0, :-1, : self._network.head_size // 2] for part in parts], 1)
