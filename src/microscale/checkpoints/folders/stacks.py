"""Writes a large stack of experts under one key, a run of experts at a time."""

import json
from pathlib import Path

import torch
from torch import Tensor

from ...display import dtype_name
from ..checkpoint import LazyTensor
from .shards import DTYPES, ShardWriter

_DTYPE_TAGS = {getattr(torch, name): tag for tag, name in DTYPES.items()}
_WHOLE_BYTES = 200_000_000  # A stack that is no larger than a shard is written whole.


def runs_to_write(stored: LazyTensor, dtype: torch.dtype) -> list[slice]:
    """Returns the runs in which to write a parameter of this dtype, or none to write it whole."""
    # Floats in a wider dtype are narrowed if all of them allow it, which one run cannot tell.
    is_settled = stored.is_packed or stored.format == dtype_name(dtype)
    return stored.runs() if is_settled and stored.nbytes > _WHOLE_BYTES else []


class StackWriter:
    """Fills a shard of its own, since safetensors can only write tensors that are whole in memory.

    Each run is encoded as if it were a stack by itself, and its tensors go to their final offsets.
    """

    def __init__(self, shards: ShardWriter, stored: LazyTensor) -> None:
        self._shards, self._shape = shards, stored.shape
        self._offsets: dict[str, int] = {}  # Where the next run of each tensor goes in the file.
        self._global_scales: list[Tensor] = []

    def add(self, tensors: dict[str, Tensor], run: slice) -> None:
        # These two are small, and are known in full only after the last run.
        small = {k: v for k, v in tensors.items() if k.endswith(("_shape", "_global_scale"))}
        large = {key: tensor for key, tensor in tensors.items() if key not in small}
        self._global_scales += [v for key, v in small.items() if key.endswith("_global_scale")]
        path = self._shards.next_path()
        if run.start == 0:
            self._write_header(path, large)
        with path.open("r+b") as file:
            for key, tensor in large.items():
                file.seek(self._offsets[key])
                self._offsets[key] += file.write(tensor.contiguous().view(torch.uint8).numpy().data)
        if run.stop == self._shape[0]:
            nbytes = sum(tensor[0].nbytes for tensor in large.values()) * self._shape[0]
            self._shards.count_written(list(large), nbytes)
            self._shards.add({key: self._whole(key) for key in small}, {})

    def _whole(self, key: str) -> Tensor:
        if key.endswith("_shape"):
            return torch.tensor(self._shape)
        # A run has a global scale for each row only if some expert's rows differ in it.
        rows = max(scale.shape[1] for scale in self._global_scales)
        return torch.cat([scale.expand(-1, rows, 1) for scale in self._global_scales])

    def _write_header(self, path: Path, first: dict[str, Tensor]) -> None:
        entries, end = {}, 0
        # Wider dtypes go first, so that every tensor is aligned to its own.
        for key, tensor in sorted(first.items(), key=lambda item: -item[1].itemsize):
            self._offsets[key], end = end, end + tensor[0].nbytes * self._shape[0]
            entries[key] = {
                "dtype": _DTYPE_TAGS[tensor.dtype],
                "shape": [self._shape[0], *tensor.shape[1:]],
                "data_offsets": [self._offsets[key], end],
            }
        header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
        header += b" " * (-len(header) % 8)
        start = path.write_bytes(len(header).to_bytes(8, "little") + header)
        self._offsets = {key: start + offset for key, offset in self._offsets.items()}
