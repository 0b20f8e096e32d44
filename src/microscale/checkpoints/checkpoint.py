"""A model whose tensors are not read yet: what every container gives, and every writer takes."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from ..display import dtype_name
from ..formats import FORMATS
from ..models.layers import Weight, find_layers
from ..tensor import QuantizedTensor
from .carried import Carried
from .progress import Progress
from .raw_files import OpenFile, check_unwritten
from .record import Record

AnyTensor = Tensor | QuantizedTensor
WHOLE = slice(None)
_TRIM_WEIGHTS = 1 << 29


@dataclass(frozen=True)
class LazyTensor:
    """One tensor. Packed experts are in `moe`'s arrangement, and floats in the model's own."""

    shape: tuple[int, ...]
    format: str  # one of FORMATS, or else the name of a dtype such as "bfloat16"
    nbytes: int  # in its container
    # Gives Values. For a stack of experts it also takes a slice, and then reads only those.
    read: Callable[..., Any]

    @property
    def is_packed(self) -> bool:
        return self.format in FORMATS

    @property
    def count(self) -> int:
        return torch.Size(self.shape).numel()

    def mapped(self, change: Callable[[Any], Any], format: str | None = None) -> "LazyTensor":
        """With `change` applied to whatever is read."""
        read = self.read
        return replace(self, format=format or self.format, read=lambda *run: change(read(*run)))


class Vocabulary(Protocol):
    """A model's tokenizer, wherever it is kept."""

    def load(self) -> Any:
        """As a transformers tokenizer."""

    def save(self, folder: Path) -> None: ...


@dataclass(frozen=True)
class Checkpoint:
    name: str
    skeleton: Any  # the transformers model on the meta device, with its two configurations
    tensors: dict[str, LazyTensor]  # by the skeleton's names and in its order; tied ones come once
    record: Record = field(default_factory=Record)
    vocabulary: Vocabulary | None = None
    carried: Carried = field(default_factory=Carried)
    files: tuple[OpenFile, ...] = ()  # all that it is read from
    left_out: str | None = None  # what those files hold that no copy of ours would

    @functools.cached_property
    def packable(self) -> dict[str, Weight]:
        layers = find_layers(self.skeleton)
        # A router that is stored packed stays so, since expanding it could round its values.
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
        """Calls action(name, values) for each tensor, and holds only one at a time."""
        done, total = 0, sum(stored.count for stored in self.tensors.values())
        for name, stored in self.tensors.items():
            action(name, stored.read())
            if done // _TRIM_WEIGHTS != (done + stored.count) // _TRIM_WEIGHTS:
                _return_free_memory()
            done += stored.count
            progress(done, total)
        check_unwritten(self.files)


def _return_free_memory() -> None:
    """glibc's heap keeps the holes that freed tensors leave, and would grow with the model."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def format_name(values: AnyTensor) -> str:
    return values.format if isinstance(values, QuantizedTensor) else dtype_name(values.dtype)
