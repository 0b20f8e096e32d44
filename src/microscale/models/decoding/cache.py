"""The fast decoder's KV cache and RoPE table, and the positions of a batch's tokens."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...torch_private import with_own_buffers
from .network import Network
from .rope import static_rope_length

TILE = 16  # The native KV cache stores positions in tiles of this size: see csrc/core/kernels.h.
_SPARE_POSITIONS = 128


class Tokens(NamedTuple):
    """The tokens of one forward pass. Each sequence's tokens are consecutive and in order."""

    ids: Tensor
    slots: Tensor
    positions: Tensor
    cos_sin: Tensor  # [rows, head_dim]: RoPE's cosines, then its sines
    runs: list[tuple[int, int, int]] | None  # (slot, start, rows) in prefill; None in decode
    kv_length: int  # Attention reads only the positions below this.


class KvCache:
    """Each layer's keys and values, as one tensor [2, slots, KV heads, capacity, head_dim].

    A slot holds one sequence. The native kernels pad head_dim and transpose each tile of keys, so
    copies always take whole tiles.
    """

    def __init__(self, network: Network, slots: int, is_native: bool) -> None:
        self._network, self.slots, self.capacity = network, slots, 0
        self._head_dim = whole_tiles(network.head_dim) if is_native else network.head_dim
        # PyTorch's attention multiplies masked values by zero, so unused ones must not be NaN.
        self._allocate = torch.empty if is_native else torch.zeros
        self.layers = [self._new(0) for _ in network.layers]
        self.lengths = [0] * slots

    def _new(self, capacity: int) -> Tensor:
        shape = (2, self.slots, self._network.kv_heads, capacity, self._head_dim)
        return self._allocate(shape, dtype=self._network.dtype, device=self._network.device)

    def reserve(self, positions: int) -> bool:
        """Grows the cache to hold `positions`, and returns whether it was reallocated."""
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


class RopeTable:
    """RoPE's cosines and sines, computed by the model's own module so that any scaling applies."""

    def __init__(self, network: Network) -> None:
        self._network, self._static_length = network, static_rope_length(network.rotary.config)
        self._table = torch.empty(0)  # cos_sin by position, while the frequencies are static

    def __call__(self, positions: Tensor, sequence_lengths: list[int]) -> Tensor:
        """Returns cos_sin [tokens, head_dim], given each token's position and sequence length."""
        longest = max(sequence_lengths)
        if min(longest, self._static_length) > len(self._table):
            length = int(min(max(2 * longest, 1024), self._static_length))
            self._table = self._compute(torch.arange(length, device=positions.device), length)
        if longest <= self._static_length:
            return self._table.index_select(0, positions)
        result = self._table.new_empty(len(positions), self._table.shape[1])
        lengths = list(map(self._scaled_for, sequence_lengths))
        for length in set(lengths):
            rows = [row for row, own in enumerate(lengths) if own == length]
            result[rows] = self._compute(positions[rows], length)
        return result

    def differ(self, length: int, other: int) -> bool:
        """Whether sequences of these two lengths use different RoPE frequencies."""
        return self._scaled_for(length) != self._scaled_for(other)

    def _scaled_for(self, length: int) -> int:
        """Returns the shortest sequence length that has the same RoPE frequencies as `length`."""
        if length <= self._static_length:
            return 1
        is_dynamic = self._network.rotary.rope_type == "dynamic"
        return length if is_dynamic else int(self._static_length) + 1

    def _compute(self, positions: Tensor, length: int) -> Tensor:
        """Computes cos_sin with the frequencies of a sequence of `length` tokens."""
        rotary, last = self._network.rotary, positions.new_full((1, 1), length - 1)
        if self._static_length < math.inf:
            # The module keeps its last frequencies as state, and other threads may be using it.
            rotary = with_own_buffers(rotary)
            rotary(last.float(), 0 * last)  # A short sequence resets dynamic NTK.
        ids = torch.cat([positions[None], last], 1)
        parts = rotary(ids.float(), ids)
        return torch.cat([part[0, :-1, : self._network.head_dim // 2] for part in parts], 1)
