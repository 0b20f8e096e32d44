"""QuantizedTensor, and the functions through which the rest of the package sees its storage."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from .arguments import check_device, check_shape, check_tensor
from .formats import Format, get_format
from .torch_private import is_zero_tensor

Value = TypeVar("Value")
_CHUNK_ELEMENTS = 1 << 21


class Layout(Protocol):
    """A backend's memory layout for a prepared tensor. Axes before the last two stay first.

    It may also have `try_linear`, a shortcut for the usual call: see backends/cpu/shortcut.py.
    If old pickles may hold an earlier form of the layout, it has `is_outdated(tensor)`.
    """

    @property
    def name(self) -> str: ...

    @property
    def ordinary(self) -> bool:
        """False if extreme values keep the tensor off the backend's fast kernels."""

    def unpack(self, tensor: "QuantizedTensor", rows: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns codes and scales [rows, ...] in the public layout, with scales for every row.

        `rows` index the tensor with its leading axes flattened, and None means all of them.
        """


class Storage(NamedTuple):
    """A QuantizedTensor's fields. Backends read them with `storage`; `from_storage` wraps them."""

    format: Format
    shape: tuple[int, ...]
    codes: Tensor  # Codes and scales are in `layout`, or in the public layout if that is None.
    scales: Tensor
    global_scale: Tensor | None  # [..., 1, 1] or [..., rows, 1]; the leading axes match `shape`
    layout: Layout | None = None
    is_prepared: bool = False  # Marks the reference backend's prepared tensors (no layout).
    lost_gradient: bool = False  # whether the source tensor required a gradient


def is_lazy(tensor: Tensor) -> bool:
    """Whether a tensor's memory does not hold its values, as with a negative view or ZeroTensor.

    The conjugate bit needs no check, since it changes only complex values.
    """
    return tensor.is_neg() or is_zero_tensor(tensor)


def materialized(value: Value) -> Value:
    """Copies a negative view or ZeroTensor, so that a kernel can read its values from memory."""
    return value.clone() if isinstance(value, Tensor) and is_lazy(value) else value  # type: ignore[return-value]


def scale_dtype(format: Format) -> torch.dtype:
    return torch.float32 if format.scale == "float32" else torch.uint8


def global_scale_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the shape of NVFP4's global scale: one value for each matrix of the tensor."""
    return (*shape[:-2], 1, 1) if len(shape) > 1 else (1,)


def check_axes(name: str, shape: Sequence[int], format: Format) -> None:
    needed = 1 if format.block_rows == 1 else 2
    if len(shape) < needed:
        raise ValueError(
            f"{name} has shape {list(shape)}, but {format.name} needs {needed} or more axes"
        )


class QuantizedTensor:
    """A float tensor stored as low-precision codes, with a scale for each block of its last axis.

    The constructor wraps and checks its arguments; it never quantizes again.

    Args:
        format: The format's name.
        codes: uint8 [..., K * bits / 8], a little-endian bit stream. A last block that is cut
            short is padded with zeros.
        scales: One for each block, row-major: E8M0 or E4M3 bytes as uint8, or float32.
        shape: The shape of the values, if its last axis is shorter than the codes imply.
        global_scale: NVFP4 only: a float32 multiplier, broadcastable to [..., rows, 1].
    """

    _storage: Storage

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
        if not torch.compiler.is_compiling():  # The compiler cannot trace `is_lazy`.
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

        global_scale = _check_global_scale(global_scale, record, shape, codes.device)
        self._storage = Storage(record, shape, codes, scales, global_scale)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores a pickle, including the older kind with one attribute per Storage field."""
        fields = {name.removeprefix("_"): value for name, value in state.items()}
        self._storage = fields.get("storage") or Storage(**fields)

    @property
    def format(self) -> str:
        """The format's full name, such as "mxfp8_e4m3"."""
        return self._storage.format.name

    @property
    def shape(self) -> torch.Size:
        """The shape of the values, [..., K]."""
        return torch.Size(self._storage.shape)

    @property
    def device(self) -> torch.device:
        return self._storage.codes.device

    @property
    def nbytes(self) -> int:
        """The bytes of memory that the codes and scales take, padding included."""
        parts = (self._storage.codes, self._storage.scales, self._storage.global_scale)
        return sum(part.numel() * part.element_size() for part in parts if part is not None)

    @property
    def codes(self) -> Tensor:
        """The elements, as uint8 [..., K * bits / 8]. A prepared tensor returns a copy."""
        return unprepared(self)._storage.codes

    @property
    def scales(self) -> Tensor:
        """One scale for each block, [..., K / block]. A prepared tensor returns a copy."""
        return unprepared(self)._storage.scales

    @property
    def global_scale(self) -> Tensor | None:
        """NVFP4's float32 multiplier, [..., 1 or rows, 1], or None in other formats."""
        return self._storage.global_scale

    def to(self, device: torch.device | str | int) -> "QuantizedTensor":
        """Returns the same values on `device`. A prepared tensor needs preparing again there."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"device is {device}; use microscale.dequantize to get floats")
        if torch.empty(0, device=device).device == self.device:
            return self
        own = unprepared(self)._storage
        codes, scales = own.codes.to(device), own.scales.to(device)
        global_scale = None if own.global_scale is None else own.global_scale.to(device)
        parts = own.format, own.shape, codes, scales, global_scale
        return from_storage(*parts, lost_gradient=self._storage.lost_gradient)

    def __len__(self) -> int:
        return self._storage.shape[0]

    def __getitem__(self, index: Any) -> "QuantizedTensor":
        """Indexes any axes but the last. Rows of fp8_b128 come back as fp8_g128."""
        axes, own = _axes_indexed(index), self._storage
        if axes >= len(own.shape):
            raise IndexError(
                f"the last axis of a QuantizedTensor holds its blocks and cannot be indexed; "
                f"this one has shape {list(own.shape)}"
            )
        if axes == len(own.shape) - 1:
            numbers = torch.arange(math.prod(own.shape[:-1]), device=self.device)
            return take_rows(self, numbers.view(own.shape[:-1])[index])
        codes, scales = own.codes[index], own.scales[index]
        global_scale = None if own.global_scale is None else own.global_scale[index]
        parts = (*codes.shape[:-2], *own.shape[-2:]), codes, scales, global_scale
        return from_storage(own.format, *parts, own.layout, lost_gradient=own.lost_gradient)

    def __repr__(self) -> str:
        state = "" if self._storage.layout is None else ", prepared"
        return f"QuantizedTensor({self.format}, {list(self.shape)}, {self.device}{state})"


def storage(q: QuantizedTensor) -> Storage:
    return q._storage


def format_of(q: QuantizedTensor) -> Format:
    return q._storage.format


def from_storage(
    format: Format, shape: Sequence[int], *fields: Any, **more: Any
) -> QuantizedTensor:
    """Wraps the fields of a `Storage` without checking that they fit together."""
    q = QuantizedTensor.__new__(QuantizedTensor)
    q._storage = Storage(format, tuple(shape), *fields, **more)
    return q


def prepared_in(
    q: QuantizedTensor, codes: Tensor, scales: Tensor, layout: Layout | None
) -> QuantizedTensor:
    """Builds the prepared form of `q` from rearranged codes and scales. Copies the global scale."""
    own = q._storage
    parts = codes, scales, _copy_of(own.global_scale), layout
    return from_storage(own.format, own.shape, *parts, True, own.lost_gradient)


def copy_over(q: QuantizedTensor, old: QuantizedTensor) -> QuantizedTensor:
    """Copies `q`, overwriting the codes or scales of `old` where shape, strides and dtype match."""

    def copied(part: Tensor, spare: Tensor) -> Tensor:
        is_alike = part.shape == spare.shape and part.stride() == spare.stride()
        return spare.copy_(part) if is_alike and part.dtype == spare.dtype else part.clone()

    new, spare = q._storage, old._storage
    codes, scales = copied(new.codes, spare.codes), copied(new.scales, spare.scales)
    return prepared_in(q, codes, scales, new.layout)


def unprepared(q: QuantizedTensor) -> QuantizedTensor:
    """Returns `q` in the public layout, the row-major one that QuantizedTensor documents."""
    own = q._storage
    if own.layout is None:
        return q
    codes, scales = own.layout.unpack(q, None)
    codes = codes.view(*own.shape[:-1], codes.shape[-1])
    scales = scales.view(*own.shape[:-1], scales.shape[-1])
    scales = scales[..., :: own.format.block_rows, :].contiguous()
    return from_storage(own.format, own.shape, codes, scales, _copy_of(own.global_scale))


def take_rows(q: QuantizedTensor, rows: Tensor) -> QuantizedTensor:
    """Gathers [*rows.shape, K] in the public layout. `rows` index the flattened leading axes."""
    own, flat = q._storage, rows.reshape(-1)
    height = own.shape[-2] if len(own.shape) > 1 else 1
    matrix, row = flat // height, flat % height
    if own.layout is not None:
        codes, scales = own.layout.unpack(q, flat)
    else:
        codes = _pick(own.codes, matrix, row)
        scales = _pick(own.scales, matrix, row // own.format.block_rows)
    global_scale = own.global_scale
    if global_scale is not None:
        per_row = global_scale.ndim > 1 and global_scale.shape[-2] > 1
        global_scale = _pick(global_scale, matrix, row * per_row).view(*rows.shape, 1)
    codes, scales = (part.view(*rows.shape, part.shape[-1]) for part in (codes, scales))
    parts = (*rows.shape, own.shape[-1]), codes, scales, global_scale
    return from_storage(own.format.by_rows(), *parts, lost_gradient=own.lost_gradient)


def row_chunks(matrix: QuantizedTensor) -> Iterator[tuple[slice, QuantizedTensor]]:
    """Splits a matrix by rows, so that a caller never dequantizes more than a few megabytes."""
    rows, columns = matrix.shape
    step = max(_CHUNK_ELEMENTS // max(columns, 1), 1)
    for first in range(0, rows, step):
        yield slice(first, first + step), matrix[first : first + step]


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
    if scale is None:  # Assuming 1 would turn a forgotten scale into wrong values.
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
    """Allocates uninitialized codes and scales for a tensor of `like`'s shape and device."""
    shape = tuple(like.shape)
    codes = like.new_empty(format.codes_shape(shape), dtype=torch.uint8)
    scales = like.new_empty(format.scales_shape(shape), dtype=scale_dtype(format))
    global_scale = None
    if format.has_global_scale:
        global_scale = like.new_empty(global_scale_shape(shape), dtype=torch.float32)
    return from_storage(format, shape, codes, scales, global_scale)
