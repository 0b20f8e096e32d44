"""The same values in another format, where that holds them exactly."""

import torch
from torch import Tensor

from ..formats import FORMATS, Format
from ..numerics.scales import as_e8m0
from ..ops.codec import dequantize, quantize
from ..tensor import (
    QuantizedTensor,
    format_of,
    from_storage,
)
from .checkpoint import AnyTensor
from .values import float_slabs


def is_exact_in(values: AnyTensor, dtype: torch.dtype) -> bool:
    if isinstance(values, Tensor) and values.dtype == dtype:
        return True
    if isinstance(values, Tensor) and (values.ndim < 2 or values.dtype == torch.float64):
        return torch.equal(values.to(dtype).to(values.dtype), values)
    return all(torch.equal(slab.to(dtype).float(), slab) for _, slab in float_slabs(values))


def exact_floats(q: QuantizedTensor) -> Tensor:
    """The values in bfloat16 if it holds them, and otherwise in float32."""
    return dequantize(q, torch.bfloat16 if is_exact_in(q, torch.bfloat16) else torch.float32)


def survives_as_floats(q: QuantizedTensor) -> bool:
    """Whether `repack` can find codes for these values again."""
    return format_of(q).scale == "e8m0" and not (q.format == "mxint8" and (q.codes == 128).any())


def repack(name: str, values: AnyTensor, format: Format) -> QuantizedTensor:
    """Values that an MX format held, in that format again."""
    shape = tuple(values.shape)
    codes = torch.empty(format.codes_shape(shape), dtype=torch.uint8)
    scales = torch.empty(format.scales_shape(shape), dtype=torch.uint8)
    for rows, slab in float_slabs(values):
        # The default rule mostly finds the very bytes. rceil always finds the values, since no
        # scale that held them is smaller than its choice.
        attempts = (quantize(slab, format.name, rule) for rule in (format.default_rule, "rceil"))
        found = next((q for q in attempts if torch.equal(dequantize(q), slab)), None)
        if found is None or format.scale != "e8m0":
            raise ValueError(
                f"{name} is recorded as {format.name}, but holds other values; it has been "
                "changed or damaged since it was saved"
            )
        codes.flatten(0, -2)[rows], scales.flatten(0, -2)[rows] = found.codes, found.scales
    return QuantizedTensor(format.name, codes, scales, shape)


def are_powers_of_two(scales: Tensor) -> bool:
    """Zero counts too, as the scale of a block of zeros."""
    return bool((as_e8m0(scales)[1] | (scales == 0)).all())


def as_mxint8(q: QuantizedTensor) -> QuantizedTensor:
    """From int8_g32 with scales that `are_powers_of_two`."""
    vanished, codes = q.scales == 0, q.codes
    if vanished.any():
        codes = codes.unflatten(-1, (-1, 32)).masked_fill(vanished[..., None], 0).flatten(-2)
    exponents = as_e8m0(q.scales)[0].masked_fill(vanished, 0)
    return from_storage(FORMATS["mxint8"], q.shape, codes, exponents, None)
