"""Element types and block formats, as frozen dataclasses.

The build generates the C++ table from this file, so it may import only the standard library.
"""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Element:
    """An element type: a low-precision float, or a two's complement fixed-point integer."""

    bits: int
    mantissa_bits: int
    min_exponent: int  # the exponent of the smallest normal value
    largest: float
    has_infinity: bool = False
    is_integer: bool = False

    @property
    def emax(self) -> int:
        return math.frexp(self.largest)[1] - 1

    def value(self, code: int) -> float:
        negative, magnitude = divmod(code, 1 << (self.bits - 1))
        if self.is_integer:
            return (code - (negative << self.bits)) * 2.0**-self.mantissa_bits
        exponent, mantissa = divmod(magnitude, 1 << self.mantissa_bits)
        significand = min(exponent, 1) + mantissa * 2.0**-self.mantissa_bits
        value = significand * 2.0 ** (self.min_exponent + max(exponent - 1, 0))
        if value > self.largest:
            value = math.inf if self.has_infinity and mantissa == 0 else math.nan
        return -value if negative else value


E2M1 = Element(bits=4, mantissa_bits=1, min_exponent=0, largest=6.0)
E2M3 = Element(bits=6, mantissa_bits=3, min_exponent=0, largest=7.5)
E3M2 = Element(bits=6, mantissa_bits=2, min_exponent=-2, largest=28.0)
E4M3 = Element(bits=8, mantissa_bits=3, min_exponent=-6, largest=448.0)
E5M2 = Element(bits=8, mantissa_bits=2, min_exponent=-14, largest=57344.0, has_infinity=True)
INT8 = Element(bits=8, mantissa_bits=6, min_exponent=0, largest=127 / 64, is_integer=True)
INT4 = Element(bits=4, mantissa_bits=2, min_exponent=0, largest=7 / 4, is_integer=True)

ScaleType = Literal["e8m0", "e4m3", "float32"]

_POWER_OF_TWO_RULES = ("floor", "ceil", "even", "rceil")
_RULES: dict[ScaleType, tuple[str, ...]] = {
    "e8m0": (*_POWER_OF_TWO_RULES, "search"),
    "e4m3": ("amax", "search"),
    "float32": ("amax", *_POWER_OF_TWO_RULES),
}


@dataclass(frozen=True)
class Format:
    """A block format: each tile of `block_rows` by `block` elements shares one scale."""

    name: str
    element: Element
    scale: ScaleType
    block: int
    default_rule: str
    block_rows: int = 1

    @property
    def has_global_scale(self) -> bool:
        return self.scale == "e4m3"

    @property
    def rules(self) -> tuple[str, ...]:
        return _RULES[self.scale]

    def blocks(self, columns: int) -> int:
        return (columns + self.block - 1) // self.block

    def padded(self, columns: int) -> int:
        return self.blocks(columns) * self.block

    def codes_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], self.blocks(shape[-1]) * (self.block * self.element.bits // 8))

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.block_rows == 1:
            return (*shape[:-1], self.blocks(shape[-1]))
        scale_rows = (shape[-2] + self.block_rows - 1) // self.block_rows
        return (*shape[:-2], scale_rows, self.blocks(shape[-1]))

    def nbytes(self, shape: tuple[int, ...]) -> int:
        """The bytes that the codes and block scales of a tensor of this shape take."""
        scale_bytes = math.prod(self.scales_shape(shape)) * (4 if self.scale == "float32" else 1)
        return math.prod(self.codes_shape(shape)) + scale_bytes

    def by_rows(self) -> "Format":
        """Returns the matching format with scales for every row, such as fp8_g128 for fp8_b128."""
        key = (self.element, self.scale, self.block, 1)
        return next(
            f for f in FORMATS.values() if (f.element, f.scale, f.block, f.block_rows) == key
        )

    def check_rule(self, rule: str | None) -> str:
        """Validates a scale rule and returns it in lower case. None gives the default rule."""
        if rule is None:
            return self.default_rule
        if not isinstance(rule, str) or rule.lower() not in self.rules:
            raise ValueError(
                f"{self.name} has no scale_rule {rule!r}; choose from {', '.join(self.rules)}"
            )
        return rule.lower()


FORMATS = {
    format.name: format
    for format in (
        Format("mxfp8_e4m3", E4M3, "e8m0", 32, "rceil"),
        Format("mxfp8_e5m2", E5M2, "e8m0", 32, "rceil"),
        Format("mxfp6_e2m3", E2M3, "e8m0", 32, "even"),
        Format("mxfp6_e3m2", E3M2, "e8m0", 32, "even"),
        Format("mxfp4", E2M1, "e8m0", 32, "even"),
        Format("mxint8", INT8, "e8m0", 32, "rceil"),
        Format("nvfp4", E2M1, "e4m3", 16, "amax"),
        Format("fp8_g128", E4M3, "float32", 128, "amax"),
        Format("fp8_b128", E4M3, "float32", 128, "amax", block_rows=128),
        Format("fp4_g32", E2M1, "float32", 32, "amax"),
        Format("fp4_g128", E2M1, "float32", 128, "amax"),
        Format("int8_g32", INT8, "float32", 32, "amax"),  # GGUF's Q8_0 converts to this exactly.
        Format("int4_g32", INT4, "float32", 32, "amax"),  # So does compressed-tensors' int4.
    )
}
FORMAT_NAMES = {"mxfp8": FORMATS["mxfp8_e4m3"], "mxfp6": FORMATS["mxfp6_e2m3"], **FORMATS}


def get_format(name: str, argument: str = "format") -> Format:
    if not isinstance(name, str) or name.lower() not in FORMAT_NAMES:
        raise ValueError(f"unknown {argument} {name!r}; the formats are {', '.join(FORMAT_NAMES)}")
    return FORMAT_NAMES[name.lower()]


def get_activation_format(name: str | None) -> Format | None:
    if name is None:
        return None
    format = get_format(name, "activation_format")
    if format.block_rows != 1:
        raise ValueError(
            f"activation_format {format.name} would share scales between tokens; "
            f"use {format.by_rows().name}"
        )
    return format
