"""`microscale check`."""

import itertools
import sys
from typing import Annotated

import typer


def check(
    device: Annotated[str, typer.Option(help="The device to check.")] = "cpu",
    thorough: Annotated[
        bool, typer.Option("--all", help="On a GPU, run every case, and not a sample.")
    ] = False,
) -> None:
    """Check this machine's kernels against the reference backend."""
    from ..backends import backend_for, kernel_device
    from ..conformance import cases

    where = kernel_device(device)
    print(f"Checking {backend_for(where).describe(where)}", file=sys.stderr)
    failed = False
    chosen = cases(where, thorough or where.type == "cpu")
    for operation, group in itertools.groupby(chosen, lambda case: case.operation):
        members = list(group)
        faults = [f"  {case.format}: {fault}" for case in members for fault in case.faults()]
        formats = f"{len(members)} formats"
        if len(members) < 5:
            formats = ", ".join(case.format for case in members)
        verdict = "DIFFERS from the reference" if faults else f"ok in {formats}"
        print(f"{operation}: {verdict}", *faults, sep="\n", flush=True)
        failed |= bool(faults)
    raise typer.Exit(int(failed))
