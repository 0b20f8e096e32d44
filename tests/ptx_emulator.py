"""Runs inline PTX inside Triton's interpreter, which has no inline assembly of its own."""

import re
from types import SimpleNamespace

import ml_dtypes
import numpy as np
from triton.runtime.interpreter import TensorHandle, _get_np_dtype


def permute(a, b, selectors):
    assert not np.any(selectors & 0x8888)  # Bit 3 of a selector would replicate the byte's sign.
    source = a | b << 32
    return sum((source >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i for i in range(4))


def truth_table(a, b, c, table):
    terms = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8)]
    return sum(term * (table >> i & 1) for i, term in enumerate(terms))


def on_bfloat16_pairs(function):
    def run(*words):
        lanes = (word.astype(np.uint32).view(ml_dtypes.bfloat16) for word in words)
        result = function(*(lane.astype(np.float64) for lane in lanes))
        return result.astype(ml_dtypes.bfloat16).view(np.uint32)

    return run


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "and.b32": lambda a, b: a & b,
    "or.b32": lambda a, b: a | b,
    "lop3.b32": truth_table,
    "shl.b32": lambda a, b: a << b,
    "shr.u32": lambda a, b: a >> b,
    "shf.r.wrap.b32": lambda low, high, count: (low | high << 32) >> (count & 31),
    "prmt.b32": permute,
    "add.u32": lambda a, b: a + b,
    "sub.u32": lambda a, b: a - b,
    "mad.lo.u32": lambda a, b, c: a * b + c,
    "setp.eq.u32": lambda a, b: a == b,
    "setp.eq.and.u32": lambda a, b, c: (a == b) & (c == 1),
    "selp.b32": lambda a, b, c: np.where(c, a, b),
    "max.bf16x2": on_bfloat16_pairs(np.fmax),
    "fma.rn.bf16x2": on_bfloat16_pairs(lambda a, b, c: a * b + c),
}


def emulate(ptx, inputs, outputs):
    """Registers $0 and on are the outputs, and the inputs follow. Each is an array of threads."""
    threads = len(inputs[0])
    given = {f"${outputs + index}": values for index, values in enumerate(inputs)}
    registers = {}

    def read(name):
        if name[0] == "{":
            low, high = map(read, name[1:-1].split(", "))
            return low | high << 16
        if name[0].isdigit():
            return np.full(threads, int(name, 0), np.uint64)
        return (given | registers)[name]

    for statement in ptx.removeprefix("{").removesuffix("}").split(";")[:-1]:
        name, operands = statement.strip().split(" ", 1)
        if name != ".reg":
            target, *sources = re.findall(r"\{.*?\}|[^, ]+", operands)
            result = INSTRUCTIONS[name](*map(read, sources)).astype(np.uint64) & 0xFFFFFFFF
            parts = (result & 0xFFFF, result >> 16) if target[0] == "{" else (result,)
            registers.update(zip(target.strip("{}").split(", "), parts, strict=True))
            if "$" in target:  # An output may share an input's register.
                given.clear()
    return [registers[f"${index}"] for index in range(outputs)]


class InlineAssembly:
    """Stands in for `create_inline_asm`. It packs elements along the last axis, or the first."""

    def __init__(self, order):
        self.order, self.seen = order, set()

    def __call__(self, ptx, constraints, values, types, is_pure, pack):
        self.seen.add(ptx)
        inputs = []
        for value in values:
            size = min(value.data.itemsize * pack, 4)
            words = value.data.flatten(self.order).view(f"<u{size}").astype(np.uint64)
            inputs.extend(words.reshape(value.data.size // pack, -1).T)
        assert len(inputs) == constraints.count(",") + 1 - constraints.count("=")
        registers, results = iter(emulate(ptx, inputs, constraints.count("="))), []
        for kind in types:
            dtype = _get_np_dtype(kind.scalar)
            size = dtype.itemsize * pack
            words = np.stack([next(registers) for _ in range(-(-size // 4))], 1)
            data = words.astype(f"<u{min(size, 4)}").view(dtype).flatten()
            data = data.reshape(values[0].data.shape, order=self.order).copy()
            results.append(TensorHandle(data, kind.scalar))
        return SimpleNamespace(get_result=results.__getitem__)
