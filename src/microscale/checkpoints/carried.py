"""What a checkpoint holds beside the model that we run, such as a vision tower or MTP layers."""

import dataclasses
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..display import listed
from .raw_files import OpenFile

if TYPE_CHECKING:
    from .checkpoint import LazyTensor
    from .folders.texts import Texts


@dataclass(frozen=True)
class Carried:
    """It passes unchanged into every folder that is made from the checkpoint."""

    tensors: "dict[str, LazyTensor]" = field(default_factory=dict)  # by the folder's keys
    # Where we run the text model of a multimodal one: the whole model's configuration, and how
    # the text model's keys begin in the model and in the folder.
    outer_config: Any = None
    prefixes: dict[str, str] = field(default_factory=dict)
    texts: "Texts | None" = None  # which has the image processor's files, if there are any
    files: tuple[OpenFile, ...] = ()  # which the tensors are read from
    lost: str = ""  # describes tensors that can no longer be read

    def describe(self) -> str:
        groups = {".".join(key.split(".")[:3]) for key in self.tensors}
        return f"{len(self.tensors):,} tensors that microscale does not run ({listed(groups)})"

    def without_tensors(self) -> "Carried":
        return Carried(texts=self.texts, lost=self.describe()) if self.tensors else self

    def __deepcopy__(self, memo: Any) -> "Carried":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """The tensors are read from open files, which cannot go to another process."""
        kept = self.without_tensors()
        return Carried, tuple(getattr(kept, own.name) for own in dataclasses.fields(kept))
