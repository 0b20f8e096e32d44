"""Runs the inline PTX in a small emulator, against the portable version and against ml_dtypes."""

import re

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from microscale.backends.triton.kernels import nibbles


def permute(a, b, selectors):
    assert selectors & 0x8888 == 0  # Bit 3 of a selector would replicate the byte's sign.
    source = a | b << 32
    return sum((source >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i for i in range(4))


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "and.b32": lambda a, b: a & b,
    "or.b32": lambda a, b: a | b,
    "shl.b32": lambda a, b: a << b & 0xFFFFFFFF,
    "shr.u32": lambda a, b: a >> b,
    "prmt.b32": permute,
}


def emulate(ptx, word, outputs):
    """Registers $0 and on are the outputs, and the input follows them."""
    registers = {f"${outputs}": word}
    for name, operands in re.findall(r"^([a-z]\S*) (.*);$", ptx, re.MULTILINE):
        target, *sources = operands.split(", ")
        values = [int(s, 0) if s[0].isdigit() else registers[s] for s in sources]
        registers[target] = INSTRUCTIONS[name](*values)
        if target.startswith("$"):  # An output may share the input's register.
            registers.pop(f"${outputs}", None)
    return [registers[f"${index}"] for index in range(outputs)]


@triton.jit
def portable_version(packed, low, high, TO_E4M3: tl.constexpr):
    at = tl.arange(0, 4096)
    if TO_E4M3:
        first, second = nibbles.to_e4m3(tl.load(packed + at), False)
    else:
        first, second = nibbles.to_bfloat16(tl.load(packed + at), False)
    tl.store(low + at, first)
    tl.store(high + at, second)


@pytest.mark.parametrize(
    ("ptx", "kind", "factor"),
    [
        (nibbles.TO_E4M3_PTX, ml_dtypes.float8_e4m3fn, 2.0**6),
        (nibbles.TO_BFLOAT16_PTX, ml_dtypes.bfloat16, 2.0**126),
    ],
    ids=["e4m3", "bfloat16"],
)
def test_every_byte_in_every_place(ptx, kind, factor):
    packed = torch.randint(256, (4, 256, 4), dtype=torch.uint8)
    for place in range(4):
        packed[place, :, place] = torch.arange(256)
    packed, width = packed.flatten(), np.dtype(kind).itemsize
    portable = torch.zeros(2, 4096, dtype=torch.int32)
    portable_version[1,](packed, portable[0], portable[1], width == 1)

    words = np.array(
        [emulate(ptx.value, int(word), 2 * width) for word in packed.numpy().view("<u4")], "<u4"
    )
    for half, codes in enumerate((packed & 15, packed >> 4)):
        bits = words[:, half * width : (half + 1) * width].flatten().view(f"<u{width}")
        assert bits.tolist() == portable[half].tolist()
        expected = codes.numpy().view(ml_dtypes.float4_e2m1fn).astype(np.float64)
        assert (bits.view(kind).astype(np.float64) * factor).tolist() == expected.tolist()
