"""Reads a compiled kernel's resources and main loops, with the cuobjdump that Triton ships."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton

TOOL = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?(.*?)\s*;", re.MULTILINE)


def dump(cubin, option):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([TOOL, option, file.name], text=True)


def resources(compiled):
    usage = dump(compiled.asm["cubin"], "-res-usage")
    registers, stack = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    # Hopper has 65,536 registers, given out by eights, and 228 KiB, of which a block reserves one.
    by_registers = 65536 // (-(-registers // 8) * 8 * 32 * compiled.metadata.num_warps)
    blocks = min(by_registers, (228 << 10) // (compiled.metadata.shared + 1024))
    return {"registers": registers, "spilled_bytes": stack, "blocks": blocks}


def waits_first(compiled):
    """Whether `gdc_wait` comes before every branch and every access to global memory."""
    names = (text for _, text in INSTRUCTION.findall(dump(compiled.asm["cubin"], "-sass")))
    stops = r"ACQBULK|BRA|EXIT|LDG|ATOM|UTMA|UBLK|(LD|STG?|REDG?)\b"
    return next(name for name in names if re.match(stops, name)) == "ACQBULK"


def main_loops(compiled):
    """Describes each innermost loop that holds an MMA. A loop ends in a backward branch."""
    code = [
        (int(at, 16), text)
        for at, text in INSTRUCTION.findall(dump(compiled.asm["cubin"], "-sass"))
    ]
    loops, last_end = [], -1
    for end, text in code:
        branch = re.match(r"BRA\S* .*?0x([0-9a-f]+)$", text)
        if branch and last_end < int(branch[1], 16) < end:
            body = "\n".join(text for at, text in code if int(branch[1], 16) <= at <= end)
            if re.search(r"^\w*MMA", body, re.MULTILINE) and "EXIT" not in body:
                loops.append(describe(body, compiled.metadata.num_warps // 4))
                last_end = end
    return loops


def describe(body, warpgroups):
    def count(pattern):
        return len(re.findall(f"^(?:{pattern})", body, re.MULTILINE))

    shapes = [[*map(int, shape)] for shape in re.findall(r"GMMA\.(\d+)x(\d+)x(\d+)", body)]
    # cp.async's wait names how many commit groups may still be in flight.
    pending = re.search(r"^DEPBAR\.LE SB0, (\w+)", body, re.MULTILINE)
    return {
        "instructions": count(".") * warpgroups,  # Each of an SM's four schedulers issues these.
        "rows": shapes[0][1] if shapes else None,
        "weights": sum(n * k for n, _, k in shapes) * warpgroups,
        "barriers": count(r"BAR\."),
        "blocking_loads": count(r"LDG\.|LDG |LD\.|LDL"),
        "shared_stores": count("STS"),
        "byte_stores": count(r"STS\.[US]8"),
        "steps_in_flight": int(pending[1], 0) // count("LDGDEPBAR") if pending else 0,
    }


def packs_of_bytes(ptx):
    """For each use of fragments.py's byte packing, its count of distinct words and its shifts."""
    ptx = re.sub(r"\n\s*\.loc.*", "", ptx)
    constants = dict(re.findall(r"mov\.b32\s+(%r\d+), (\d+);", ptx))
    parts = re.findall(r"sub\.u32 turn, (\S+), \d+;\n.*\n\s*shf\.r\.wrap\.b32 byte, (\S+),", ptx)
    packs = (parts[first : first + 4] for first in range(0, len(parts), 4))
    return [
        [len({word for _, word in pack}), [constants.get(shift, shift) for shift, _ in pack]]
        for pack in packs
    ]
