"""What every layout's reader does: replace a tensor's stored parts by the whole."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....formats import FORMATS
from ....tensor import QuantizedTensor
from ...checkpoint import WHOLE, LazyTensor
from ...record import Record

E8M0_DTYPES = ("uint8", "float8_e8m0fnu")
E4M3_DTYPES = ("float8_e4m3fn",)
FLOAT_SCALE_DTYPES = ("float32", "bfloat16", "float16")


@dataclasses.dataclass(frozen=True)
class Parts:
    source: str
    tensors: dict[str, LazyTensor]  # readers change this in place
    notes: dict[str, str]
    settings: dict[str, Any]  # the quantization_config
    record: Record

    @property
    def method(self) -> str:
        return self.settings["quant_method"]

    def stems(self, suffix: str) -> list[str]:
        return [key.removesuffix(suffix) for key in self.tensors if key.endswith(suffix)]

    def take(self, key: str, dtypes: Sequence[str], axes: int | None = None) -> LazyTensor:
        if key not in self.tensors:
            raise ValueError(f"{self.source} lacks {key}; download the model again")
        part = self.tensors.pop(key)
        if part.format not in dtypes or axes not in (None, len(part.shape)):
            raise ValueError(
                f"{key} is {part.format} {list(part.shape)} in {self.source}, but its layout has "
                f"{' or '.join(dtypes)} there" + (f", with {axes} axes" if axes else "")
            )
        return part

    def take_scalar(self, key: str) -> LazyTensor:
        part = self.take(key, ["float32"])
        if part.count != 1:
            raise ValueError(f"{key} has {part.count} values in {self.source}, but must have one")
        return part.mapped(lambda value: value.reshape(()))

    def put(
        self,
        key: str,
        format: str,
        shape: Sequence[int],
        codes: LazyTensor,
        scales: LazyTensor,
        global_scale: LazyTensor | None = None,
    ) -> None:
        """The codes may be of any dtype, and cut into any axes after the rows."""
        shape, record = tuple(shape), FORMATS[format]
        if key in self.tensors:
            raise ValueError(f"{self.source} holds {key} both as it is and quantized")
        if codes.shape[: len(shape) - 1] != shape[:-1] or scales.shape != record.scales_shape(
            shape
        ):
            raise ValueError(
                f"{key} has codes {list(codes.shape)} and scales {list(scales.shape)} in "
                f"{self.source}, which do not make {format} of shape {list(shape)}"
            )

        def read(part: slice = WHOLE) -> QuantizedTensor:
            stream = codes.read(part).view(torch.uint8).flatten(len(shape) - 1)
            factors = scales.read(part)
            factors = factors.float() if record.scale == "float32" else factors.view(torch.uint8)
            whole = global_scale.read(part).clone() if global_scale else None
            try:
                return QuantizedTensor(format, stream, factors, (len(stream), *shape[1:]), whole)
            except (ValueError, TypeError) as error:
                raise ValueError(f"{key} is misshapen in {self.source}: {error}") from None

        nbytes = sum(part.nbytes for part in (codes, scales, global_scale) if part)
        self.tensors[key] = LazyTensor(shape, format, nbytes, read)

    def change(self, key: str, format: str, change: Callable[[Any], Any]) -> None:
        self.tensors[key] = self.tensors[key].mapped(change, format)
