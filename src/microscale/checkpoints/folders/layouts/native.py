"""quant_method "microscale": any format and shape, each tensor as QuantizedTensor holds it.

The codes take the weight's own key, with an axis more. A loader that does not know this layout
then stops at their shape; under another key it would leave the weight random.
"""

import torch
from torch import Tensor

from ....formats import FORMATS
from ....tensor import (
    QuantizedTensor,
    format_of,
)
from .parts import Parts


def read(parts: Parts) -> None:
    for key, name in parts.record.formats.items():
        format = FORMATS[name]
        lengths = parts.take(f"{key}_shape", ["int64"], axes=1)
        if lengths.count not in (2, 3):
            raise ValueError(f"{key}_shape has {lengths.count} lengths in {parts.source}")
        shape = lengths.read().tolist()
        codes = parts.take(key, ["uint8"], axes=len(shape) + 1)
        scales = parts.take(f"{key}_scale", ["float32" if format.scale == "float32" else "uint8"])
        whole = parts.take(f"{key}_global_scale", ["float32"]) if format.has_global_scale else None
        parts.put(key, name, shape, codes, scales, whole)


def encode(key: str, q: QuantizedTensor) -> dict[str, Tensor]:
    tensors = {
        key: q.codes.unflatten(-1, (format_of(q).blocks(q.shape[-1]), -1)),
        f"{key}_scale": q.scales,
        f"{key}_shape": torch.tensor(q.shape),
    }
    return tensors | ({} if q.global_scale is None else {f"{key}_global_scale": q.global_scale})
