"""Writes the formats of formats.py as C++. Usage: generate_formats.py FORMATS_PY OUTPUT."""

import runpy
import sys
from pathlib import Path
from typing import Any


def element_literal(element: Any) -> str:
    magnitudes = range(1 << (element.bits - 1))
    largest_code = max(code for code in magnitudes if element.value(code) <= element.largest)
    return (
        f"{{{element.bits}, {element.mantissa_bits}, {element.min_exponent}, {element.emax}, "
        f"{float(element.largest).hex()}f, {largest_code}, "
        f"{element.has_infinity:d}, {element.is_integer:d}}}"
    )


source, output = sys.argv[1:]
formats = runpy.run_path(source)
elements = "".join(
    f"inline constexpr Element k{name.title()}{element_literal(value)};\n"
    for name, value in formats.items()
    if isinstance(value, formats["Element"])
)
records = "".join(
    f'  {{"{format.name}", {element_literal(format.element)}, Scale::k{format.scale.title()}, '
    f"{format.block}, {format.block_rows}, Rule::k{format.default_rule.title()}}},\n"
    for format in formats["FORMATS"].values()
)
Path(output).write_text(f"{elements}inline constexpr Format kFormatRecords[] = {{\n{records}}};\n")
