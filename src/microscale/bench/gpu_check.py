"""`make gpu-check`: runs the conformance cases and benchmarks on a GPU, and writes a JSON file.

It needs only torch, numpy and triton, and neither the compiled core nor an installation.
"""

import argparse
import multiprocessing
import os
import sys
import time
import traceback
from pathlib import Path

import torch

from ..backends import kernel_device, use_backend
from ..conformance import cases
from .report import Table, to_json

# A conformance case that is unfinished after _CASES_SECONDS counts as a fault. No benchmark table
# starts after _SECONDS, so that the whole check ends within eight minutes.
_CASES_SECONDS, _SECONDS = 240, 400


def _faults(index: int, device: torch.device) -> list[str]:
    case = cases(device)[index]
    try:
        with use_backend("triton"):
            found = list(case.faults())
    except Exception:  # A kernel that fails to compile is one fault, and the check goes on.
        found = [traceback.format_exc()]
    return [f"{case.operation}, {case.format}: {fault}" for fault in found]


def _check(device: torch.device, indices: range) -> list[str]:
    """Runs the cases in several processes, because nearly all of the time goes to compiling."""
    workers, faults = min(os.cpu_count() or 1, 16, len(indices)), []
    deadline = time.monotonic() + _CASES_SECONDS
    with multiprocessing.get_context("spawn").Pool(workers, torch.set_num_threads, (1,)) as pool:
        pending = {index: pool.apply_async(_faults, (index, device)) for index in indices}
        for index, result in pending.items():
            try:
                faults += result.get(max(deadline - time.monotonic(), 0))
            except multiprocessing.TimeoutError:
                case = cases(device)[index]
                faults.append(f"{case.operation}, {case.format}: crashed, or ran out of time")
    return faults


def _wrong_rows(table: Table) -> list[str]:
    """Lists table rows clearly less accurate than MXFP4 (SQNR about 19 dB, calc_diff 0.007)."""
    return [
        f"{table.title}: {row}"
        for row in table.rows
        if not (row.get("sqnr_db", 99) > 17 and row.get("diff", 0) < 0.01)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument(
        "--rehearse", action="store_true", help="a few tiny cases, for TRITON_INTERPRET=1"
    )
    options, start = parser.parse_args(), time.monotonic()
    try:
        device = torch.device("cpu") if options.rehearse else kernel_device("cuda")
    except ValueError:
        parser.exit(1, "gpu-check needs triton, and a GPU of sm_80 or later that torch can see\n")
    from .gpu import BENCHMARKS

    count = len(cases(device))
    indices = range(count - 1 if options.rehearse else 0, count)
    faults = _check(device, indices)
    print(f"{len(indices)} cases, {len(faults)} faults", flush=True)

    tables: list[Table] = []
    unfinished = list(BENCHMARKS)
    progress = {"cases": len(indices), "faults": faults, "unfinished": unfinished}

    def save() -> None:
        seconds = round(time.monotonic() - start)
        report = to_json(tables, device, **progress, seconds=seconds)
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.write_text(report, encoding="utf-8")

    with use_backend("triton"):
        save()
        for name, benchmark in BENCHMARKS.items():
            try:
                for table in benchmark(device, options.rehearse):
                    tables.append(table)
                    faults.extend(_wrong_rows(table))
                    save()
                    print(f"{time.monotonic() - start:.0f} s: {table.title}", flush=True)
                    if time.monotonic() - start > _SECONDS:
                        print(f"Out of time before the end of {', '.join(unfinished)}")
                        return 1
                unfinished.remove(name)
            except Exception:  # Record the failure, and still run the other benchmarks.
                faults.append(f"{name}: {traceback.format_exc()}")
        save()
    print(*faults, f"{len(faults)} faults in all; see {options.output}", sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
