"""Keeping float32 scales that are all powers of two as E8M0 bytes, in a prepared tensor.

Weights stream from memory, so fp4_g32 then takes 17 bytes a block in place of 20.
"""

from ..formats import FORMATS, Format
from ..numerics.scales import as_e8m0
from ..tensor import (
    QuantizedTensor,
    format_of,
    from_storage,
)

_WITH_BYTE_SCALES = {"fp4_g32": FORMATS["mxfp4"]}


def with_byte_scales(q: QuantizedTensor) -> QuantizedTensor:
    """The same values in an MX format, where there is one that holds them; otherwise `q`."""
    format = _WITH_BYTE_SCALES.get(q.format)
    if format is None:
        return q
    exponents, kept = as_e8m0(q.scales)
    return from_storage(format, q.shape, q.codes, exponents, None) if kept.all() else q


def stored_format(q: QuantizedTensor, byte_scales: bool) -> Format:
    return _WITH_BYTE_SCALES[q.format] if byte_scales else format_of(q)
