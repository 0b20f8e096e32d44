"""QuantizedTensor and its invariants."""

import math
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from .arguments import check_device, check_shape, check_tensor
from .formats import Format, get_format

Value = TypeVar("Value")


class Layout(Protocol):
    """How a backend has arranged a prepared tensor. Stack axes stay first in its storage."""

    @property
    def name(self) -> str: ...

    @property
    def ordinary(self) -> bool:
        """False if extreme values keep the tensor off the backend's fast kernels."""

    def unpack(self, tensor: "QuantizedTensor", rows: Tensor | None) -> tuple[Tensor, Tensor]:
        """Public codes and scales, [rows, ...], of some rows or all, counted through the stack.

        Every row gets scales of its own.
        """


def is_lazy(tensor: Tensor) -> bool:
    """Whether its memory does not hold its values, as with a negative view or a ZeroTensor.

    The conjugate bit needs no check, since it changes only complex values.
    """
    return tensor.is_neg() or tensor._is_zerotensor()


def materialized(value: Value) -> Value:
    """A lazy tensor as one that a kernel can read through its pointer; anything else as it is."""
    return value.clone() if isinstance(value, Tensor) and is_lazy(value) else value  # type: ignore[return-value]


def scale_dtype(format: Format) -> torch.dtype:
    return torch.float32 if format.scale == "float32" else torch.uint8


def global_scale_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """One scale for each matrix of a stack."""
    return (*shape[:-2], 1, 1) if len(shape) > 1 else (1,)


def check_axes(name: str, shape: Sequence[int], format: Format) -> None:
    needed = 1 if format.block_rows == 1 else 2
    if len(shape) < needed:
        raise ValueError(
            f"{name} has shape {list(shape)}, but {format.name} needs {needed} or more axes"
        )


class QuantizedTensor:
    """Codes and scales that stand for a float tensor, in blocks along its last axis.

    The constructor wraps and checks; it never quantizes again. The underscored members are shared
    by the whole package, and private to it.

    Args:
        format: The format's name.
        codes: uint8 [..., K * bits / 8], a little-endian bit stream. A last block that is cut
            short is padded with zeros.
        scales: One for each block, row-major: E8M0 or E4M3 bytes as uint8, or float32.
        shape: The shape of the values, if its last axis is shorter than the codes imply.
        global_scale: NVFP4 only: a float32 multiplier, broadcastable to [..., rows, 1].
    """

    _format: Format
    _shape: tuple[int, ...]
    _codes: Tensor  # these two are in `_layout`'s arrangement, or the public one if that is None
    _scales: Tensor
    _global_scale: Tensor | None  # [..., 1, 1] or [..., rows, 1], with the stack axes in full
    _layout: Layout | None
    _lost_gradient = False  # whether it was quantized from a tensor that needed a gradient
    _is_prepared = False  # the reference backend prepares a tensor without giving it a layout

    def __init__(
        self,
        format: str,
        codes: Tensor,
        scales: Tensor,
        shape: Sequence[int] | None = None,
        global_scale: Tensor | None = None,
    ) -> None:
        record = get_format(format)
        check_tensor("codes", codes, (torch.uint8,))
        check_tensor("scales", scales, (scale_dtype(record),))
        check_device("scales", scales.device, "codes", codes.device)
        check_axes("codes", codes.shape, record)
        for name, tensor in (("scales", scales), ("global_scale", global_scale)):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                raise ValueError(f"{name} requires a gradient, but would get none; detach it")
        if not torch.compiler.is_compiling():  # which cannot trace the question
            codes, scales, global_scale = map(materialized, (codes, scales, global_scale))  # type: ignore[assignment]

        if shape is None:
            shape = (*codes.shape[:-1], codes.shape[-1] * 8 // record.element.bits)
        shape = tuple(shape)
        check_axes("shape", shape, record)
        if any(length < 0 for length in shape):
            raise ValueError(f"shape is {list(shape)}, but no axis can be negative")
        reason = f"for {record.name} of shape {list(shape)}"
        padded = record.codes_shape(shape)
        unpadded = (*shape[:-1], (shape[-1] * record.element.bits + 7) // 8)
        if tuple(codes.shape) == unpadded and unpadded != padded:
            codes = torch.nn.functional.pad(codes, (0, padded[-1] - unpadded[-1]))
        check_shape("codes", codes.shape, padded, reason)
        check_shape("scales", scales.shape, record.scales_shape(shape), reason)

        self._format, self._shape, self._layout = record, shape, None
        self._codes, self._scales = codes, scales
        self._global_scale = _check_global_scale(global_scale, record, shape, codes.device)

    @classmethod
    def _of(
        cls,
        format: Format,
        shape: Sequence[int],
        codes: Tensor,
        scales: Tensor,
        global_scale: Tensor | None,
        layout: Layout | None = None,
    ) -> "QuantizedTensor":
        """Wraps parts that are known to fit together."""
        self = cls.__new__(cls)
        self._format, self._shape, self._layout = format, tuple(shape), layout
        self._codes, self._scales, self._global_scale = codes, scales, global_scale
        return self

    def _with_storage(
        self, codes: Tensor, scales: Tensor, layout: Layout | None
    ) -> "QuantizedTensor":
        """The same values, prepared in these codes and scales. It shares no memory with `self`."""
        global_scale = _copy_of(self._global_scale)
        result = self._of(self._format, self._shape, codes, scales, global_scale, layout)
        result._lost_gradient, result._is_prepared = self._lost_gradient, True
        return result

    def _copied_over(self, old: "QuantizedTensor") -> "QuantizedTensor":
        """A copy, in `old`'s memory wherever that is arranged alike."""

        def copied(part: Tensor, spare: Tensor) -> Tensor:
            alike = (part.shape, part.stride(), part.dtype) == (
                spare.shape,
                spare.stride(),
                spare.dtype,
            )
            return spare.copy_(part) if alike else part.clone()

        codes, scales = copied(self._codes, old._codes), copied(self._scales, old._scales)
        return self._with_storage(codes, scales, self._layout)

    @property
    def format(self) -> str:
        """The format's full name, such as "mxfp8_e4m3"."""
        return self._format.name

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._shape)

    @property
    def device(self) -> torch.device:
        return self._codes.device

    @property
    def nbytes(self) -> int:
        """The memory held, padding included."""
        parts = (self._codes, self._scales, self._global_scale)
        return sum(part.numel() * part.element_size() for part in parts if part is not None)

    @property
    def codes(self) -> Tensor:
        """The codes in the public layout; of a prepared tensor, a copy."""
        return self._public()._codes

    @property
    def scales(self) -> Tensor:
        """The scales in the public layout; of a prepared tensor, a copy."""
        return self._public()._scales

    @property
    def global_scale(self) -> Tensor | None:
        """NVFP4's multiplier; of a prepared tensor, a copy."""
        return self._global_scale if self._layout is None else _copy_of(self._global_scale)

    def to(self, device: torch.device | str | int) -> "QuantizedTensor":
        """The same values on `device`. A prepared tensor that moves needs preparing again."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"device is {device}; use microscale.dequantize to get floats")
        if torch.empty(0, device=device).device == self.device:
            return self
        public = self._public()
        global_scale = None if self._global_scale is None else self._global_scale.to(device)
        codes, scales = public._codes.to(device), public._scales.to(device)
        moved = self._of(self._format, self._shape, codes, scales, global_scale)
        moved._lost_gradient = self._lost_gradient
        return moved

    def __len__(self) -> int:
        return self._shape[0]

    def __getitem__(self, index: Any) -> "QuantizedTensor":
        """Indexes any axes but the last. Rows of fp8_b128 come back as fp8_g128."""
        axes = _axes_indexed(index)
        if axes >= len(self._shape):
            raise IndexError(
                f"the last axis of a QuantizedTensor holds its blocks and cannot be indexed; "
                f"this one has shape {list(self._shape)}"
            )
        if axes < len(self._shape) - 1:
            codes, scales = self._codes[index], self._scales[index]
            global_scale = None if self._global_scale is None else self._global_scale[index]
            shape = (*codes.shape[:-2], *self._shape[-2:])
            part = self._of(self._format, shape, codes, scales, global_scale, self._layout)
        else:
            numbers = torch.arange(math.prod(self._shape[:-1]), device=self.device)
            part = self._take_rows(numbers.view(self._shape[:-1])[index])
        part._lost_gradient = self._lost_gradient
        return part

    def __repr__(self) -> str:
        state = "" if self._layout is None else ", prepared"
        return f"QuantizedTensor({self.format}, {list(self._shape)}, {self.device}{state})"

    def _take_rows(self, rows: Tensor) -> "QuantizedTensor":
        """[*rows.shape, K] in the public layout. Rows are counted through the whole stack."""
        flat = rows.reshape(-1)
        height = self._shape[-2] if len(self._shape) > 1 else 1
        matrix, row = flat // height, flat % height
        if self._layout is not None:
            codes, scales = self._layout.unpack(self, flat)
        else:
            codes = _pick(self._codes, matrix, row)
            scales = _pick(self._scales, matrix, row // self._format.block_rows)
        global_scale = self._global_scale
        if global_scale is not None:
            per_row = global_scale.ndim > 1 and global_scale.shape[-2] > 1
            global_scale = _pick(global_scale, matrix, row * per_row).view(*rows.shape, 1)
        return self._of(
            self._format.by_rows(),
            (*rows.shape, self._shape[-1]),
            codes.view(*rows.shape, codes.shape[-1]),
            scales.view(*rows.shape, scales.shape[-1]),
            global_scale,
        )

    def _public(self) -> "QuantizedTensor":
        if self._layout is None:
            return self
        codes, scales = self._layout.unpack(self, None)
        codes = codes.view(*self._shape[:-1], codes.shape[-1])
        scales = scales.view(*self._shape[:-1], scales.shape[-1])
        scales = scales[..., :: self._format.block_rows, :].contiguous()
        return self._of(self._format, self._shape, codes, scales, self.global_scale)


def _copy_of(part: Tensor | None) -> Tensor | None:
    return None if part is None else part.clone()


def _pick(part: Tensor, matrix: Tensor, row: Tensor) -> Tensor:
    part = torch.atleast_2d(part)
    return part.reshape(math.prod(part.shape[:-2]), *part.shape[-2:])[matrix, row]


def _axes_indexed(index: Any) -> int:
    items = index if isinstance(index, tuple) else (index,)
    if any(item is Ellipsis for item in items):
        raise IndexError("a QuantizedTensor cannot be indexed with ...; name its leading axes")
    axes = 0
    for item in items:
        if isinstance(item, slice):
            axes += 1
        elif item is not None:
            tensor = item if isinstance(item, Tensor) else torch.as_tensor(item)
            axes += tensor.ndim if tensor.dtype in (torch.bool, torch.uint8) else 1
    return axes


def _check_global_scale(
    scale: Tensor | None, format: Format, shape: tuple[int, ...], device: torch.device
) -> Tensor | None:
    if not format.has_global_scale:
        if scale is not None:
            raise ValueError(f"global_scale is given, but {format.name} has none")
        return None
    if scale is None:  # assuming 1 would turn a forgotten scale into wrong values
        raise ValueError(f"{format.name} needs global_scale; pass torch.ones(()) if there is none")
    check_tensor("global_scale", scale, (torch.float32,))
    check_device("global_scale", scale.device, "codes", device)

    per_row = (*shape[:-1], 1)
    pairs = zip(reversed(scale.shape), reversed(per_row), strict=False)
    if scale.ndim > len(per_row) or any(have not in (1, need) for have, need in pairs):
        raise ValueError(
            f"global_scale has shape {list(scale.shape)}, but must broadcast to {list(per_row)}"
        )
    varies_by_row = scale.ndim > 1 and scale.shape[-2] != 1
    return scale.expand(per_row if varies_by_row else global_scale_shape(shape)).contiguous()


def empty_quantized(format: Format, like: Tensor) -> QuantizedTensor:
    """Uninitialized storage for `like`'s values, on its device."""
    shape = tuple(like.shape)
    codes = like.new_empty(format.codes_shape(shape), dtype=torch.uint8)
    scales = like.new_empty(format.scales_shape(shape), dtype=scale_dtype(format))
    global_scale = None
    if format.has_global_scale:
        global_scale = like.new_empty(global_scale_shape(shape), dtype=torch.float32)
    return QuantizedTensor._of(format, shape, codes, scales, global_scale)
