"""A folder's safetensors files, read one tensor at a time."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from .folder import Folder, read_json, refuse_lfs_pointer

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_LARGEST_HEADER = 100_000_000  # the format's own limit

Readers = dict[str, Callable[[], Tensor]]


@contextlib.contextmanager
def open_tensors(folder: Folder) -> Iterator[Readers]:
    """For each tensor's name, a function that reads it."""
    readers: Readers = {}
    with contextlib.ExitStack() as stack:
        for path in _find_shards(folder):
            try:
                # Not mapped, or every page that was read would stay in the process's memory.
                shard = stack.enter_context(safe_open(path, "pt", backend="pread"))
            except SafetensorError as error:
                raise ValueError(_diagnose(path, error)) from None
            names = shard.keys()
            if repeated := readers.keys() & names:
                raise ValueError(f"{path} repeats {listed(repeated)}; download the model again")
            readers |= {name: partial(shard.get_tensor, name) for name in names}
        yield readers


def listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names))


def _find_shards(folder: Folder) -> list[Path]:
    index = folder.path / _INDEX
    if (folder.path / _SINGLE).is_file() or not index.is_file():
        if folder.fetch(_SINGLE).is_file():
            return [folder.path / _SINGLE]
        raise FileNotFoundError(
            f"{folder.name} has no {_SINGLE} or {_INDEX}; save it as safetensors, "
            "since microscale does not unpickle"
        )
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{index} has no weight_map; download the model again")
    names = sorted(set(map(str, weight_map.values())))
    if outside := [name for name in names if Path(name).name != name]:
        raise ValueError(f"{index} points outside its folder, to {listed(outside)}")
    if missing := [name for name in names if not folder.fetch(name).is_file()]:
        raise FileNotFoundError(f"{folder.name} lacks {listed(missing)}; download the model again")
    return [folder.path / name for name in names]


def _diagnose(path: Path, error: SafetensorError) -> str:
    refuse_lfs_pointer(path)
    size = path.stat().st_size
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        expected = 8 + header_bytes if header_bytes <= _LARGEST_HEADER else 0
        # A header that makes no sense leaves only the library's own message.
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            header = json.loads(file.read(max(expected - 8, 0)))
            header.pop("__metadata__", None)
            expected += max(entry["data_offsets"][1] for entry in header.values())
    if size < expected:
        return f"{path} is cut short: it has {size:,} bytes of {expected:,}; download it again"
    return f"{path} is damaged ({error}); download it again"
