"""`microscale bench`."""

import enum
import importlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from . import options
from .plots import check_plot


class Benchmark(enum.StrEnum):
    codec = "codec"
    linear = "linear"
    grouped = "grouped"
    moe = "moe"
    dispatch = "dispatch"
    generate = "generate"
    rollout = "rollout"


def bench(
    benchmark: Annotated[Benchmark, typer.Argument(help="What to time.")],
    device: Annotated[str, typer.Option(help="Where to run.")] = "cpu",
    as_json: options.Json = False,
    plot: Annotated[
        Path | None, typer.Option(help="Also draw a roofline plot to this file.")
    ] = None,
    published: Annotated[
        bool,
        typer.Option(
            "--published", help="For linear and grouped: the sweeps of MSLK and DeepGEMM."
        ),
    ] = False,
    quick: Annotated[
        bool, typer.Option("--quick", help="Small sizes, to try the command; not figures to quote.")
    ] = False,
    model: Annotated[
        str | None, typer.Option(help="For generate and rollout, in place of their own.")
    ] = None,
    recipe: Annotated[
        list[str] | None, typer.Option(help="For those two, repeatable; llama.cpp runs the first.")
    ] = None,
    activation_format: Annotated[
        str | None,
        typer.Option(help="For those two: mxint8 in generate, and in rollout 'none', for exact."),
    ] = None,
) -> None:
    """Measure error and speed, beside PyTorch and, where installed, llama.cpp and torchao."""
    if published and benchmark not in (Benchmark.linear, Benchmark.grouped):
        raise ValueError(f"{benchmark} has no published sweep; linear and grouped have")
    if (model or recipe or activation_format) and benchmark not in (
        Benchmark.generate,
        Benchmark.rollout,
    ):
        raise ValueError("--model, --recipe and --activation-format are for generate and rollout")
    if plot:
        _check_plot(plot, benchmark, device)

    from ..backends import kernel_device
    from ..bench import report, roofline, timing
    from .progress import quiet_libraries

    quiet_libraries()
    where = kernel_device(device)
    rounding = activation_format or ("mxint8" if benchmark is Benchmark.generate else "none")
    module = importlib.import_module(f"..bench.{benchmark}", __package__)
    if benchmark in (Benchmark.generate, Benchmark.rollout):
        is_exact = rounding.lower() == "none"
        results = module.run(model, recipe or [], None if is_exact else rounding, where, quick)
    elif benchmark is Benchmark.dispatch:
        results = module.run(device, quick)
    elif where.type == "cpu":
        results = (module.run_published if published else module.run)(quick)
    else:  # a GPU is quick enough to run the published sweeps always
        from ..bench import gpu

        results = gpu.BENCHMARKS[benchmark](where, quick)
    facts = "; ".join(f"{name} {value}" for name, value in report.machine(where).items())
    print(f"{facts}\nTiming {benchmark}; keep the machine idle.", file=sys.stderr)
    tables = []
    for table in results:
        tables.append(table)
        if not as_json:
            report.print_table(table)
    if as_json and tables:  # under torchrun, only the first rank has any
        print(report.to_json(tables, where))
    if plot:
        job, nbytes = timing.read_job()
        roofline.plot_roofline(tables, nbytes / timing.race([job], 0.5)[0] / 1e9, plot)


def _check_plot(plot: Path, benchmark: Benchmark, device: str) -> None:
    if benchmark not in ("linear", "grouped", "moe") or device != "cpu":
        raise ValueError("--plot draws the roofline of linear, grouped or moe on the cpu only")
    check_plot(plot)
