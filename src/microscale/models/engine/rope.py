"""RoPE for the engine: the context length, when the frequencies change, and their table."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...torch_private import with_own_buffers


def unscaled_context_length(config: Any) -> float:
    """The context length without RoPE scaling, which sizes calibration and benchmark windows."""
    stated = getattr(config.get_text_config(), "max_position_embeddings", None)
    return stated if stated and stated > 0 else math.inf  # XLNet states -1 for no limit.


def context_length(config: Any) -> float:
    """Returns max_position_embeddings, or more if RoPE scaling extends the context."""
    config = config.get_text_config()
    if (stated := unscaled_context_length(config)) == math.inf:
        return math.inf
    lengths = [stated]
    for rope in _parameter_sets(config):
        kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings")
        if kind in ("llama3", "longrope"):
            # If the stated length is already extended, it need not equal factor * original.
            extends = stated <= (original or stated)
        elif kind == "linear":
            # Gemma 3 scales only its global layers, and states the length after scaling.
            extends = rope is config.rope_parameters
        else:
            extends = kind in ("yarn", "dynamic")
        if extends:
            lengths.append(int((original or stated) * (rope.get("factor") or 1)))
    return max(lengths)


def static_rope_length(config: Any) -> float:
    """Returns the sequence length beyond which LongRoPE or dynamic NTK changes its frequencies."""
    lengths = [math.inf]
    for rope in _parameter_sets(config):
        if rope.get("rope_type") == "longrope":
            lengths.append(rope["original_max_position_embeddings"])
        elif rope.get("rope_type") == "dynamic":
            lengths.append(config.max_position_embeddings)
    return min(lengths)


def _parameter_sets(config: Any) -> list[dict[str, Any]]:
    """Lists the model's RoPE parameters. Some models have a set for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [value for value in rope.values() if isinstance(value, dict)] or [rope]


class RopeTable:
    """RoPE's cosines and sines, computed by the model's own module so that any scaling applies."""

    def __init__(
        self, rotary: Any, layer_type: str | None, is_doubled: bool, device: torch.device
    ) -> None:
        self._rotary, self._is_doubled = rotary, is_doubled
        self._layer_type = () if layer_type is None else (layer_type,)
        kind = rotary.rope_type[layer_type] if layer_type else rotary.rope_type
        self._is_dynamic = "dynamic" in kind
        varies = self._is_dynamic or kind == "longrope"
        self._static_length = static_rope_length(rotary.config) if varies else math.inf
        # By position, while the frequencies are static.
        positions = torch.arange(2, device=device)
        self._table = self._compute(positions, 2)
        self.width = self._table.shape[1]
        longest = int(min(self._static_length, 1 << 24))
        # A module may have a rule of its own for long sequences, which the table would miss.
        self.is_regular = torch.equal(self._compute(positions, longest), self._table)

    def __call__(self, positions: Tensor, sequence_lengths: Sequence[int]) -> Tensor:
        """Returns cos_sin [rows, width], given each row's position and sequence length."""
        longest, table = max(sequence_lengths), self._table
        if min(longest, self._static_length) > len(table):
            length = int(min(max(2 * longest, 1024), self._static_length))
            table = self._compute(torch.arange(length, device=positions.device), length)
            self._table = table
        if longest <= self._static_length:
            return table.index_select(0, positions)
        result = table.new_empty(len(positions), self.width)
        lengths = list(map(self.regime, sequence_lengths))
        for length in set(lengths):
            rows = [row for row, own in enumerate(lengths) if own == length]
            result[rows] = self._compute(positions[rows], length)
        return result

    def regime(self, length: int) -> int:
        """Returns the shortest sequence length that has the same frequencies as `length`."""
        if length <= self._static_length:
            return 1
        return length if self._is_dynamic else int(self._static_length) + 1

    @torch.no_grad()
    def _compute(self, positions: Tensor, length: int) -> Tensor:
        """Computes cos_sin with the frequencies of a sequence of `length` tokens."""
        rotary, last = self._rotary, positions.new_full((1, 1), length - 1)
        if self._static_length < math.inf:
            # The module keeps its last frequencies as state, and other threads may be using it.
            rotary = with_own_buffers(rotary)
            rotary(last.float(), 0 * last, *self._layer_type)  # A short sequence resets them.
        ids = torch.cat([positions[None], last], 1)
        if hasattr(rotary, "mrope_section"):  # Text has the same position on M-RoPE's three axes.
            ids = ids.expand(3, -1, -1)
        parts = [part[0, :-1] for part in rotary(ids.float(), ids, *self._layer_type)]
        return torch.cat([part.chunk(2, 1)[0] if self._is_doubled else part for part in parts], 1)
