"""This process's resident memory. Linux alone reports it; elsewhere the figures are None."""

import re
from collections.abc import Callable
from pathlib import Path

_PROCESS = Path("/proc/self")


def growth_in_megabytes(action: Callable[[], object], at_peak: bool = False) -> float | None:
    """How much more the process holds after `action`, or held at most during it."""
    if not _PROCESS.exists():
        action()
        return None
    if at_peak:
        (_PROCESS / "clear_refs").write_text("5")  # forgets the peak so far
    before = _megabytes("VmRSS")
    action()
    return _megabytes("VmHWM" if at_peak else "VmRSS") - before


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", (_PROCESS / "status").read_text())[0]) * 1024e-6
