"""Tensors and files that microscale copies but does not run, such as MTP layers."""

import dataclasses
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..display import listed
from .provenance import Provenance
from .raw_files import OpenFile

if TYPE_CHECKING:
    from .checkpoint import LazyTensor
    from .folders.texts import Texts


@dataclass(frozen=True)
class Carried:
    """The extra tensors and files that are copied unchanged into every output folder."""

    tensors: "dict[str, LazyTensor]" = field(default_factory=dict)  # By their keys in the folder.
    texts: "Texts | None" = None  # The source's config, tokenizer and image processor files.
    provenance: Provenance = field(default_factory=Provenance)
    files: tuple[OpenFile, ...] = ()  # The open files that `tensors` are read from.
    lost: str = ""  # Describes the tensors that had to be dropped, for a warning when saving.

    def describe(self) -> str:
        groups = {".".join(key.split(".")[:3]) for key in self.tensors}
        return f"{len(self.tensors):,} tensors that microscale does not run ({listed(groups)})"

    def without_tensors(self) -> "Carried":
        if not self.tensors:
            return self
        return dataclasses.replace(self, tensors={}, files=(), lost=self.describe())

    def __deepcopy__(self, memo: Any) -> "Carried":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles without the tensors, whose open files cannot be sent to another process."""
        kept = self.without_tensors()
        return Carried, tuple(getattr(kept, own.name) for own in dataclasses.fields(kept))
