"""Reads and writes a folder's safetensors shards, without holding the model in memory."""

import contextlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ...display import listed
from ..checkpoint import ALL, LazyTensor
from ..engines import named_weights
from ..raw_files import OpenFile, cut_short, refuse_lfs_pointer
from .files import Folder

_SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD_FILES = (_SINGLE, INDEX, "model-*-of-*.safetensors")
_LARGEST_HEADER = 100_000_000  # The safetensors format sets this limit.
# Shards are kept small, since each is held in memory until it is written.
_SHARD_BYTES = 200_000_000

DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "C64": "complex64",
    "BOOL": "bool",
}


@dataclass
class Shards:
    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)  # All shards' `__metadata__`, merged.
    files: list[OpenFile] = field(default_factory=list)


def open_shards(folder: Folder, files: Sequence[Path] | None = None) -> Shards:
    shards = Shards()
    for path in files or _find_shards(folder):
        file = folder.open(path)
        try:
            with safe_open(path, "pt", backend="pread"):
                pass  # Opening makes safetensors validate the header against the file.
        except SafetensorError as error:
            raise ValueError(_diagnose(file, error)) from None
        start = _header_end(file)
        header = json.loads(file.read(8, start - 8).numpy().tobytes())
        shards.metadata |= header.pop("__metadata__", None) or {}
        tensors = {key: _stored(file, start, entry) for key, entry in header.items()}
        repeated = shards.tensors.keys() & tensors.keys()
        # Shards may share a tensor, but a shard with nothing new is a misnamed copy of another.
        is_copy = repeated and len(repeated) == len(tensors)
        if is_copy or not all(_are_same(shards.tensors[key], tensors[key]) for key in repeated):
            raise ValueError(f"{path} repeats {listed(repeated)}; download the model again")
        shards.tensors |= tensors
        shards.files.append(file)
    return shards


def _are_same(one: LazyTensor, other: LazyTensor) -> bool:
    if (one.shape, one.format) != (other.shape, other.format):
        return False
    return torch.equal(*(stored.read().flatten().view(torch.uint8) for stored in (one, other)))


def _header_end(file: OpenFile) -> int:
    return 8 + int.from_bytes(os.pread(file.descriptor, 8, 0), "little")


def _stored(file: OpenFile, start: int, entry: dict[str, Any]) -> LazyTensor:
    shape, (first, end) = tuple(entry["shape"]), entry["data_offsets"]
    dtype = DTYPES.get(entry["dtype"], entry["dtype"])

    def read(part: slice = ALL) -> Tensor:
        if entry["dtype"] not in DTYPES:
            raise ValueError(f"{file.path} has a tensor of {dtype}, which microscale cannot read")
        data, own_shape = file.read_part(start + first, end - first, shape, part)
        return data.view(getattr(torch, dtype)).view(own_shape)

    return LazyTensor(shape, dtype, end - first, read, is_sliceable=True)


class ShardWriter:
    def __init__(self, folder: Path, on_written: Callable[[Path], None]) -> None:
        self._folder, self._on_written = folder, on_written
        self._pending: dict[str, Tensor] = {}
        self._metadata: dict[str, str] = {}
        self._written: list[list[str]] = []  # The keys in each shard written so far.
        self.nbytes = 0

    def add(self, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        """Queues tensors and metadata that must go into the same shard."""
        self._pending |= {key: tensor.contiguous() for key, tensor in tensors.items()}
        self._metadata |= metadata
        if sum(tensor.nbytes for tensor in self._pending.values()) >= _SHARD_BYTES:
            self._flush()

    def finish(self) -> None:
        if self._pending:
            self._flush()
        count = len(self._written)
        weight_map: dict[str, str] = {}
        for index, keys in enumerate(self._written):
            name = _SINGLE if count == 1 else f"model-{index + 1:05}-of-{count:05}.safetensors"
            path = (self._folder / str(index)).rename(self._folder / name)
            path.chmod(self._folder.stat().st_mode & 0o666)  # Follow the user's umask.
            weight_map |= dict.fromkeys(keys, name)
        if count > 1:
            contents = {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map}
            (self._folder / INDEX).write_text(json.dumps(contents, indent=2), encoding="utf-8")

    def next_path(self) -> Path:
        return self._folder / str(len(self._written))

    def count_written(self, keys: list[str], nbytes: int) -> None:
        """Takes the file at `next_path` as a finished shard, with these tensors in it."""
        self._on_written(self.next_path())
        self._written.append(keys)
        self.nbytes += nbytes

    def _flush(self) -> None:
        save_file(self._pending, self.next_path(), {"format": "pt", **self._metadata})
        self.count_written(list(self._pending), sum(t.nbytes for t in self._pending.values()))
        self._pending, self._metadata = {}, {}


def _find_shards(folder: Folder) -> list[Path]:
    named = named_weights(folder.settings())
    if named and Path(named).name != named:
        raise ValueError(f"the config.json of {folder.name} points outside its folder, to {named}")
    single, index_name = named or _SINGLE, named or INDEX
    has_index = index_name in folder.texts.contents
    if not has_index or (not named and (folder.path / single).is_file()):
        if folder.fetch(single).is_file():
            return [folder.path / single]
        raise FileNotFoundError(
            f"{folder.name} has no {named or f'{_SINGLE} or {INDEX}'}; save it as safetensors, "
            "since microscale does not unpickle"
        )
    index, weight_map = folder.path / index_name, folder.texts.json(index_name).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{index} has no weight_map; download the model again")
    names = sorted(set(map(str, weight_map.values())))
    if outside := [name for name in names if Path(name).name != name]:
        raise ValueError(f"{index} points outside its folder, to {listed(outside)}")
    if missing := [name for name in names if not folder.fetch(name).is_file()]:
        raise FileNotFoundError(f"{folder.name} lacks {listed(missing)}; download the model again")
    return [folder.path / name for name in names]


def _diagnose(file: OpenFile, error: SafetensorError) -> str:
    refuse_lfs_pointer(file.path, os.pread(file.descriptor, 64, 0))
    size, start = file.path.stat().st_size, _header_end(file)
    expected = start if start <= _LARGEST_HEADER else 0
    # If the header cannot be parsed, fall back on safetensors' own message.
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        header = json.loads(os.pread(file.descriptor, max(min(expected, size) - 8, 0), 8))
        header.pop("__metadata__", None)
        expected += max(entry["data_offsets"][1] for entry in header.values())
    if size < expected:
        return cut_short(file.path, expected)
    return f"{file.path} is damaged ({error}); download it again"
