"""`make gpu-check`: the conformance cases on a GPU, then the benchmarks, into one JSON file.

It needs torch and triton only: not the compiled core, and no installation.
"""

import argparse
import concurrent.futures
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

# No table starts after this, which leaves the last one time to end within eight minutes.
_SECONDS = 400


def _faults(index: int, device: torch.device) -> list[str]:
    case = cases(device)[index]
    try:
        with use_backend("triton"):
            found = list(case.faults())
    except Exception:  # a kernel that does not compile is one fault, not the end of the check
        found = [traceback.format_exc()]
    return [f"{case.operation}, {case.format}: {fault}" for fault in found]


def _check(device: torch.device, indices: range) -> list[str]:
    """In several processes, because nearly all of the time goes to compiling."""
    workers = min(os.cpu_count() or 1, 16, len(indices))
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(
        workers, context, torch.set_num_threads, (1,)
    ) as pool:
        results = pool.map(_faults, indices, [device] * len(indices))
        return [fault for faults in results for fault in faults]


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
    print(*faults, f"{len(indices)} cases, {len(faults)} faults", sep="\n", flush=True)

    tables: list[Table] = []
    unfinished = list(BENCHMARKS)

    def save() -> None:
        seconds = round(time.monotonic() - start)
        report = to_json(
            tables,
            device,
            cases=len(indices),
            faults=faults,
            unfinished=unfinished,
            seconds=seconds,
        )
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.write_text(report, encoding="utf-8")

    with use_backend("triton"):
        save()
        for name, benchmark in BENCHMARKS.items():
            for table in benchmark(device, options.rehearse):
                tables.append(table)
                save()
                print(f"{time.monotonic() - start:.0f} s: {table.title}", flush=True)
                if time.monotonic() - start > _SECONDS:
                    print(f"Out of time before the end of {', '.join(unfinished)}")
                    return 1
            unfinished.remove(name)
        save()
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
