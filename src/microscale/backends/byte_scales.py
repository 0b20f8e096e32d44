"""Lets a prepared tensor store float32 scales as E8M0 bytes, if they are all powers of two.

Decode is bound by memory bandwidth, and a block of fp4_g32 then takes 17 bytes in place of 20.
"""

from ..formats import FORMATS, Format
from ..numerics.scales import as_e8m0
from ..tensor import QuantizedTensor, format_of, from_storage

_WITH_BYTE_SCALES = {"fp4_g32": FORMATS["mxfp4"]}


def with_byte_scales(q: QuantizedTensor) -> QuantizedTensor:
    """Returns `q` in an MX format if one holds its values exactly, and otherwise `q` itself."""
    format = _WITH_BYTE_SCALES.get(q.format)
    if format is None:
        return q
    exponents, kept = as_e8m0(q.scales)
    return from_storage(format, q.shape, q.codes, exponents, None) if kept.all() else q


def stored_format(q: QuantizedTensor, byte_scales: bool) -> Format:
    return _WITH_BYTE_SCALES[q.format] if byte_scales else format_of(q)
