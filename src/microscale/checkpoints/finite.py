"""Finding a NaN or an infinity in a tensor, packed or not."""

import torch
from torch import Tensor

from ..formats import E4M3
from ..models.packing import check_finite
from ..numerics.scales import scale_values
from ..tensor import (
    QuantizedTensor,
    format_of,
)
from .checkpoint import AnyTensor


def check_values(name: str, values: AnyTensor) -> None:
    """Refuses a NaN or an infinity."""
    if isinstance(values, Tensor):
        if values.is_floating_point():
            check_finite(name, values)
        return
    check_scales(name, values)
    element = format_of(values).element
    if element.bits == E4M3.bits and not element.is_integer and values.codes.numel():
        check_finite(name, torch.tensor(element.value(int((values.codes & 127).max()))))


def check_scales(name: str, q: QuantizedTensor) -> None:
    """`quantize` gives a block with a NaN or an infinity a NaN scale, so this finds those too."""
    scales = q.scales
    if scales.dtype == torch.uint8 and scales.numel():  # NaN is the last byte, or two bytes
        scales = (scales & 127 if format_of(q).scale == "e4m3" else scales).max()[None]
    check_finite(name, scale_values(scales, format_of(q)))
    if q.global_scale is not None:
        check_finite(name, q.global_scale)
