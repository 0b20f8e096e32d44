"""Checkpoint: a model whose tensors are read on demand. Readers return it, and writers take it."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from ..display import dtype_name
from ..formats import FORMATS, get_activation_format
from ..memory import trim_heap
from ..models.layers import Weight, find_layers
from ..tensor import QuantizedTensor
from .carried import Carried
from .raw_files import OpenFile, check_unwritten

# A Progress is called with the number of weights done so far, and their total.
Progress = Callable[[int, int], None]
# A Stages is called with the title of each stage of a job, and returns that stage's Progress.
Stages = Callable[[str], Progress]
VERSION = 1
_ORIGIN_KEYS = ("recipe", "method", "scale_rules", "calibration_tokens", "requantized_from")
AnyTensor = Tensor | QuantizedTensor
ALL = slice(None)
_TRIM_WEIGHTS = 1 << 29
_RUN_WEIGHTS = 1 << 25  # A run of experts takes 128 MB in float32, unless one expert takes more.


def no_progress(done: int, total: int) -> None:
    pass


def no_stages(title: str) -> Progress:
    return no_progress


@dataclass(frozen=True)
class Record:
    """The metadata that microscale saves beside the tensors. docs/checkpoints.md lists it."""

    origin: dict[str, Any] = field(default_factory=dict)  # How the model was quantized.
    activation_format: str | None = None
    # The format of each tensor whose stored dtype does not reveal it, by its name in the file.
    formats: dict[str, str] = field(default_factory=dict)

    def to_json(self, formats: dict[str, str]) -> dict[str, Any]:
        own = {"version": VERSION, "activation_format": self.activation_format, "formats": formats}
        return self.origin | own

    @classmethod
    def from_json(cls, value: Any, source: str) -> "Record":
        if value is None:
            return cls()
        version = value.get("version") if isinstance(value, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise ValueError(
                f"{source} has format version {version}, but this microscale reads up to "
                f"{VERSION}; upgrade it"
            )
        formats = value.get("formats") if version == VERSION else None
        if not isinstance(formats, dict) or any(str(f) not in FORMATS for f in formats.values()):
            raise ValueError(f"{source} has a damaged microscale record; save the model again")
        get_activation_format(value.get("activation_format"))
        origin = {key: value[key] for key in _ORIGIN_KEYS if key in value}
        return cls(origin, value.get("activation_format"), formats)


@dataclass(frozen=True)
class LazyTensor:
    """A tensor read on demand. Packed experts are [E, N, K]; floats keep the model's layout."""

    shape: tuple[int, ...]
    format: str  # A key of FORMATS, or a dtype's name such as "bfloat16".
    nbytes: int  # The size on disk.
    # `read()` returns an AnyTensor. On a stack of experts, `read(slice)` reads only those experts.
    read: Callable[..., Any]
    # The quantized type on disk, such as GGUF's "Q4_K", if `read` expands it to floats.
    expanded_from: str | None = None
    # Whether `read(slice)` costs only its share, so that a stack can be read a run at a time.
    is_sliceable: bool = False

    @property
    def is_packed(self) -> bool:
        return self.format in FORMATS

    @property
    def count(self) -> int:
        return torch.Size(self.shape).numel()

    def runs(self, part: slice = ALL) -> list[slice]:
        """Splits a large stack, or a part of it, into runs of a few experts. Others have none."""
        if not self.is_sliceable or len(self.shape) != 3 or self.count <= _RUN_WEIGHTS:
            return []
        experts = range(self.shape[0])[part]
        step = max(_RUN_WEIGHTS * self.shape[0] // self.count, 1)
        return [slice(first, min(first + step, experts.stop)) for first in experts[::step]]

    def mapped(self, change: Callable[[Any], Any], format: str | None = None) -> "LazyTensor":
        """Returns a LazyTensor that applies `change` to the values as they are read."""
        read = self.read
        return replace(self, format=format or self.format, read=lambda *run: change(read(*run)))


class Vocabulary(Protocol):
    """A model's tokenizer, from a folder, a GGUF file or the caller."""

    def load(self) -> Any:
        """Returns a transformers tokenizer."""

    def save(self, folder: Path) -> None: ...


@dataclass(frozen=True)
class Checkpoint:
    name: str
    skeleton: Any  # The transformers model on the meta device: its structure, without weights.
    tensors: dict[str, LazyTensor]  # By state dict name. A tied weight appears once.
    record: Record = field(default_factory=Record)
    vocabulary: Vocabulary | None = None
    carried: Carried = field(default_factory=Carried)
    files: tuple[OpenFile, ...] = ()  # All the files that the checkpoint is read from.
    left_out: str | None = None  # Says what a converted copy would lose, for error messages.

    @functools.cached_property
    def packable(self) -> dict[str, Weight]:
        layers = find_layers(self.skeleton)
        # A router that is stored packed stays packed, since dequantizing could round its values.
        routers = [weight for weight in layers.routers if self.tensors[weight.names[0]].is_packed]
        return {weight.names[0]: weight for weight in layers.weights + routers}

    @property
    def has_experts(self) -> bool:
        return any(weight.kind == "experts" for weight in self.packable.values())

    def tokenizer(self) -> Any:
        if self.vocabulary is None:
            raise FileNotFoundError(f"{self.name} has no tokenizer; copy the original's files in")
        return self.vocabulary.load()

    def each(self, progress: Progress, action: Callable[[str, Any], None]) -> None:
        """Calls action(name, values) for each tensor, with one tensor in memory at a time."""
        for name, stored in self.in_turn(progress):
            action(name, stored.read())

    def in_turn(self, progress: Progress) -> Iterator[tuple[str, LazyTensor]]:
        """Yields each tensor unread, and counts it as done when the next is asked for."""
        done, total = 0, sum(stored.count for stored in self.tensors.values())
        for name, stored in self.tensors.items():
            yield name, stored
            if done // _TRIM_WEIGHTS != (done + stored.count) // _TRIM_WEIGHTS:
                trim_heap()
            done += stored.count
            progress(done, total)
        check_unwritten(self.files)


def format_name(values: AnyTensor) -> str:
    return values.format if isinstance(values, QuantizedTensor) else dtype_name(values.dtype)
