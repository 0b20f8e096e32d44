"""How large a checkpoint will be once it is written."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from ..formats import FORMATS
from ..tensor import QuantizedTensor
from .checkpoint import Checkpoint
from .folders.texts import PROCESSOR_FILES
from .gguf import blocks

# Bounds on what one stored tensor adds to the headers and the index, and the configuration.
_KEY_BYTES, _CONFIG_BYTES = 300, 4096


@dataclass(frozen=True)
class SizeEstimator:
    """Errs on the large side."""

    is_gguf: bool
    packed: bool

    def exact(self, q: QuantizedTensor) -> int:
        """Of an MX tensor inside the layers. In GGUF its type can depend on its values."""
        if not self.is_gguf:
            return q.nbytes
        encoded = blocks.encode(q.to("cpu"), self.packed)
        return encoded[1].nbytes if encoded else 2 * q.shape.numel()

    def expected(self, source: Checkpoint, name: str) -> int:
        stored, weight = source.tensors[name], source.packable.get(name)
        if not stored.is_packed:
            return 4 * stored.count if self.is_gguf and weight is None else stored.nbytes
        format = FORMATS[stored.format]
        is_table = weight is not None and weight.kind == "embeddings"
        as_floats = (2 if format.scale == "e8m0" else 4) * stored.count
        if self.is_gguf:
            kind = blocks.type_for(format.name, stored.shape[-1], self.packed)
            is_unscaled = is_table and format.has_global_scale
            return as_floats if kind is None or is_unscaled else kind.nbytes(stored.shape)
        if is_table and format.scale == "e8m0":
            return as_floats
        wider_scales = stored.count // format.block * (format.name == "mxint8")
        return format.nbytes(stored.shape) + wider_scales

    def total(self, source: Checkpoint) -> int:
        """With the headers and the tokenizer."""
        total = _CONFIG_BYTES + sum(self.expected(source, name) for name in source.tensors)
        for stored in source.tensors.values():
            matrices = stored.shape[0] if len(stored.shape) == 3 and not self.is_gguf else 1
            total += 3 * _KEY_BYTES * matrices
        if not self.is_gguf:
            total += sum(s.nbytes + 2 * _KEY_BYTES for s in source.carried.tensors.values())
            total += source.carried.texts.nbytes(PROCESSOR_FILES) if source.carried.texts else 0
        if source.vocabulary is not None:
            with tempfile.TemporaryDirectory() as name:
                source.vocabulary.save(Path(name))
                total += sum(file.stat().st_size for file in Path(name).rglob("*"))
        return total
