"""`make gpu-check`: checks and times what models run on a GPU, and writes JSON as it goes.

It runs from a checkout that has not been installed. Each part has a process of its own.
"""

import argparse
import importlib
import os
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..backends import CPU, kernel_device, use_backend
from ..conformance import cases
from .core_build import CoreBuild, use_built_core
from .isolation import Ended, Job, run_isolated
from .report import Table, to_json

# Each part's module and function, most valuable first. It yields tables, and faults as text.
_PARTS = {
    "moe": ("gpu", "time_moe"),
    "model": ("gpu_models", "time_model"),
    "conformance": ("gpu_check", "check_case"),
    "experts-on-cpu": ("gpu_models", "time_experts_on_cpu"),
    "nccl": ("gpu_models", "time_one_rank"),
    "grouped": ("gpu", "time_grouped"),
    "host": ("host", "time_host"),
    "codec": ("gpu", "time_codec"),
    "linear": ("gpu", "time_linear"),
}
_NEED_THE_CORE = ("experts-on-cpu", "host")
_PART_SECONDS, _MAX_WORKERS = 240, 16
# Unless a row names its own limit, it must be about as good as MXFP4: 19 dB, or a diff of 0.007.
_LEAST_DB, _MOST_DIFF = 17, 0.01


def check_case(device: torch.device, quick: bool, index: int) -> Iterator[str]:
    torch.set_num_threads(1)
    yield from cases(device, thorough=not quick)[index].faults()


def _run_part(name: str, device: torch.device, quick: bool, *arguments: Any) -> Iterator[Any]:
    module, function = _PARTS[name]
    if name in _NEED_THE_CORE:
        use_built_core()
    part = getattr(importlib.import_module(f".{module}", __package__), function)
    if device == CPU and name not in _NEED_THE_CORE:  # a dry run, in Triton's interpreter
        with use_backend("triton"):
            yield from part(device, quick, *arguments)
    else:
        yield from part(device, quick, *arguments)


def _jobs(name: str, device: torch.device, quick: bool) -> list[Job]:
    run = partial(_run_part, name, device, quick)
    if name != "conformance":
        return [Job(name, run, _PART_SECONDS)]
    every = list(enumerate(cases(device, thorough=not quick)))
    return [
        Job(f"{case.operation} in {case.format}", partial(run, index), _PART_SECONDS)
        for index, case in (every[:1] if quick else every)
    ]


def wrong_rows(table: Table) -> list[str]:
    """Lists the rows, baselines included, whose result is inaccurate or was not checked."""

    def is_right(row: dict[str, Any]) -> bool:
        if "diff" in row:
            return bool(row["diff"] < _MOST_DIFF)
        return bool(row.get("sqnr_db", 0) > row.get("least_db", _LEAST_DB))

    return [f"{table.title}: {row}" for row in table.rows if not is_right(row)]


def _parse() -> tuple[argparse.Namespace, torch.device]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--only", nargs="+", choices=list(_PARTS), default=list(_PARTS))
    parser.add_argument("--seconds", type=float, default=540, help="when to stop")
    parser.add_argument(
        "--rehearse", action="store_true", help="a few tiny cases, for TRITON_INTERPRET=1"
    )
    options = parser.parse_args()
    try:
        return options, CPU if options.rehearse else kernel_device("cuda")
    except ValueError:
        parser.exit(1, "gpu-check needs triton, and a GPU of sm_80 or later that torch can see\n")


def main() -> int:
    start, (options, device) = time.monotonic(), _parse()
    deadline, tables, faults = start + options.seconds, list[Table](), list[str]()
    parts = {name: _jobs(name, device, options.rehearse) for name in options.only}
    unfinished = [job.name for jobs in parts.values() for job in jobs]

    def save() -> None:
        progress = {"faults": faults, "unfinished": unfinished}
        with use_backend("triton"):
            report = to_json(tables, device, **progress, seconds=round(time.monotonic() - start))
        options.output.parent.mkdir(parents=True, exist_ok=True)
        draft = options.output.with_suffix(".partial")  # A kill must not leave half a report.
        draft.write_text(report, encoding="utf-8")
        draft.replace(options.output)

    save()
    with CoreBuild(is_needed=any(name in parts for name in _NEED_THE_CORE)) as core:
        for name, jobs in parts.items():
            if name in _NEED_THE_CORE and (failure := core.wait(deadline)):
                faults.append(f"{name}: {failure}")
                continue
            # Only the conformance cases run side by side. They are not timed, and mostly compile.
            workers = min(os.cpu_count() or 1, _MAX_WORKERS)
            for job, result in run_isolated(jobs, workers, deadline):
                if isinstance(result, Table):
                    tables.append(result)
                    faults += wrong_rows(result)
                elif isinstance(result, Ended):
                    unfinished.remove(job.name)
                    faults += [f"{job.name}: {result.failure}"] * bool(result.failure)
                else:
                    faults.append(f"{job.name}: {result}")
                save()
            print(f"{time.monotonic() - start:.0f} s: {name}, {len(faults)} faults", flush=True)
    save()
    print(*faults, f"{len(faults)} faults in all; see {options.output}", sep="\n")
    if unfinished:
        print(f"Not finished: {', '.join(unfinished)}")
    return int(bool(faults or unfinished))


if __name__ == "__main__":
    sys.exit(main())
