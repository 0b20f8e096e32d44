"""Stores packed tensors as codes and scales, in our layout or gpt-oss's."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...formats import E4M3, FORMATS, Format
from ...tensor import QuantizedTensor, format_of
from ..checkpoint import ALL, LazyTensor, Record
from ..values import take

E8M0_DTYPES = ("uint8", "float8_e8m0fnu")
E4M3_DTYPES = ("float8_e4m3fn",)
FLOAT_SCALE_DTYPES = ("float32", "bfloat16", "float16")
GPT_OSS_SETTINGS = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


def part_dtypes(format: Format) -> tuple[torch.dtype, torch.dtype]:
    """Returns the dtypes in which other engines expect a format's codes and scales."""
    scales = {"e8m0": torch.uint8, "e4m3": torch.float8_e4m3fn, "float32": torch.float32}
    return torch.float8_e4m3fn if format.element == E4M3 else torch.uint8, scales[format.scale]


def to_parts(key: str, q: QuantizedTensor, codes: str, scales: str) -> dict[str, Tensor]:
    """Returns a matrix's codes and scales by key. `codes` and `scales` are suffixes for `key`."""
    code_dtype, scale_dtype = part_dtypes(format_of(q))
    stored = q.codes if code_dtype == torch.uint8 else q.codes[:, : q.shape[1]].view(code_dtype)
    parts = {key + codes: stored, key + scales: q.scales.view(scale_dtype)}
    if q.global_scale is not None:
        inverse = parts[f"{key}_global_scale"] = 1 / q.global_scale.flatten()
        if len(inverse) != 1 or not inverse.isfinite().all():
            raise ValueError(f"{key} has a global scale that compressed-tensors cannot hold")
    return parts


@dataclasses.dataclass
class Parts:
    """A folder's tensors. A reader `take`s codes and scales out, and `put`s packed tensors in."""

    source: str
    method: str | None  # The quant_method, or None for an unquantized folder.
    tensors: dict[str, LazyTensor]
    metadata: dict[str, str]
    settings: dict[str, Any]  # The quantization_config from config.json.
    record: Record
    config: dict[str, Any]  # All of config.json.
    left_out: str | None = None  # Says what a converted copy would lose, for error messages.
    unfollowed: str | None = None  # A setting that rounds activations, which we keep exact.
    # How a tensor is stored, by key, where that is coarser than its format: "FP8 by tensor", say.
    types: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type"))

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
        """Adds a packed tensor. `codes` may have any dtype, since each row is read as raw bytes."""
        shape, record = tuple(shape), FORMATS[format]
        if key in self.tensors:
            raise ValueError(f"{self.source} holds {key} both as it is and quantized")
        has_rows = codes.shape[: len(shape) - 1] == shape[:-1]
        if not has_rows or scales.shape != record.scales_shape(shape):
            raise ValueError(
                f"{key} has codes {list(codes.shape)} and scales {list(scales.shape)} in "
                f"{self.source}, which do not make {format} of shape {list(shape)}"
            )

        def read(part: slice = ALL) -> QuantizedTensor:
            data = codes.read(part).view(torch.uint8).flatten(len(shape) - 1)
            factors = scales.read(part)
            factors = factors.float() if record.scale == "float32" else factors.view(torch.uint8)
            scale = global_scale.read(part).clone() if global_scale else None
            try:
                return QuantizedTensor(format, data, factors, (len(data), *shape[1:]), scale)
            except (ValueError, TypeError) as error:
                raise ValueError(f"{key} is misshapen in {self.source}: {error}") from None

        nbytes = sum(part.nbytes for part in (codes, scales, global_scale) if part)
        self.tensors[key] = LazyTensor(shape, format, nbytes, read, is_sliceable=True)

    def change(self, key: str, format: str, change: Callable[[Any], Any]) -> None:
        self.tensors[key] = self.tensors[key].mapped(change, format)


def read_native(parts: Parts) -> None:
    for key, name in parts.record.formats.items():
        format = FORMATS[name]
        lengths = parts.take(f"{key}_shape", ["int64"], axes=1)
        if lengths.count not in (2, 3):
            raise ValueError(f"{key}_shape has {lengths.count} lengths in {parts.source}")
        shape = lengths.read().tolist()
        codes = parts.take(key, ["uint8"], axes=len(shape) + 1)
        scales = parts.take(f"{key}_scale", ["float32" if format.scale == "float32" else "uint8"])
        global_scale = (
            parts.take(f"{key}_global_scale", ["float32"]) if format.has_global_scale else None
        )
        parts.put(key, name, shape, codes, scales, global_scale)


def encode_native(key: str, q: QuantizedTensor) -> dict[str, Tensor]:
    """Returns the tensors that store `q` under quant_method "microscale", which takes any format.

    The codes go under the weight's own key, with one extra axis. A loader that does not know this
    layout then fails on their shape. Under another key, it would leave the weight random.
    """
    tensors = {
        key: q.codes.unflatten(-1, (format_of(q).blocks(q.shape[-1]), -1)),
        f"{key}_scale": q.scales,
        f"{key}_shape": torch.tensor(q.shape),
    }
    return tensors | ({} if q.global_scale is None else {f"{key}_global_scale": q.global_scale})


def read_gpt_oss(parts: Parts) -> None:
    """Reads MXFP4 blocks of shape [E, N, K / 32, 16]. Gate and up rows are interleaved."""
    if parts.model_type != "gpt_oss":
        raise ValueError(
            f"{parts.source} has the quant_method 'mxfp4', which is gpt-oss's layout, but is "
            "another kind of model"
        )
    for key in parts.stems("_blocks"):
        blocks = parts.take(f"{key}_blocks", ["uint8"], axes=4)
        shape = (*blocks.shape[:2], 32 * blocks.shape[2])
        parts.put(key, "mxfp4", shape, blocks, parts.take(f"{key}_scales", E8M0_DTYPES))
        if key.endswith("gate_up_proj"):
            gate_first(parts, key)


def gate_first(parts: Parts, key: str) -> None:
    """Reorders a packed stack whose gate and up rows are interleaved."""
    stack = parts.tensors[key]
    rows = torch.arange(stack.shape[1]).view(-1, 2).T.flatten()
    parts.change(key, FORMATS[stack.format].by_rows().name, lambda q: take(q, 1, rows))


def encode_gpt_oss(key: str, q: QuantizedTensor) -> dict[str, Tensor]:
    rows = torch.arange(q.shape[1])
    rows = rows.view(2, -1).T.flatten() if key.endswith("gate_up_proj") else rows
    blocks = q.codes[:, rows].unflatten(-1, (-1, 16))
    return {f"{key}_blocks": blocks, f"{key}_scales": q.scales[:, rows]}


def transposed(matrix: LazyTensor) -> LazyTensor:
    """Swaps the last two axes."""
    shape = (*matrix.shape[:-2], *matrix.shape[:-3:-1])
    return dataclasses.replace(matrix.mapped(lambda stored: stored.mT.contiguous()), shape=shape)
