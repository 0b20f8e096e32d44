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
    plot: Annotated[Path | None, typer.Option(help="Also plot a roofline to this file.")] = None,
    published: Annotated[
        bool, typer.Option("--published", help="MSLK's sweep for linear, DeepGEMM's for grouped.")
    ] = False,
    quick: Annotated[
        bool, typer.Option("--quick", help="Small sizes, to try the command; not figures to quote.")
    ] = False,
    model: Annotated[str | None, typer.Option(help="The model for generate and rollout.")] = None,
    recipe: Annotated[
        list[str] | None,
        typer.Option(help="For generate and rollout; repeatable. llama.cpp runs the first."),
    ] = None,
    activation_format: Annotated[
        str | None,
        typer.Option(help="For generate (default mxint8) and rollout (default 'none': exact)."),
    ] = None,
) -> None:
    """Measure error and speed, beside PyTorch and, where installed, llama.cpp and torchao."""
    if published and benchmark not in (Benchmark.linear, Benchmark.grouped):
        raise ValueError(f"{benchmark} has no published sweep; linear and grouped have")
    takes_model = benchmark in (Benchmark.generate, Benchmark.rollout)
    if (model or recipe or activation_format) and not takes_model:
        raise ValueError("--model, --recipe and --activation-format are for generate and rollout")
    if plot:
        if benchmark not in ("linear", "grouped", "moe") or device != "cpu":
            raise ValueError("--plot draws the roofline of linear, grouped or moe on the cpu only")
        check_plot(plot)

    from ..backends import kernel_device
    from ..bench import codec, dispatch, matmul, report
    from .progress import quiet_libraries

    quiet_libraries()
    where = kernel_device(device)
    if takes_model:
        name = activation_format or ("mxint8" if benchmark is Benchmark.generate else "none")
        run = importlib.import_module(f"..bench.{benchmark}", __package__).run
        results = run(model, recipe or [], None if name.lower() == "none" else name, where, quick)
    elif benchmark is Benchmark.dispatch:
        results = dispatch.run(device, quick)
    elif where.type == "cpu":
        on_cpu = matmul.PUBLISHED if published else {"codec": codec.run, **matmul.BENCHMARKS}
        results = on_cpu[benchmark](quick)
    else:  # The GPU benchmarks always run the published sweeps.
        from ..bench import gpu

        results = gpu.BENCHMARKS[benchmark](where, quick)
    facts = "; ".join(f"{name} {value}" for name, value in report.machine(where).items())
    print(f"{facts}\nTiming {benchmark}; keep the machine idle.", file=sys.stderr)
    tables = []
    for table in results:
        tables.append(table)
        if not as_json:
            report.print_table(table)
    if as_json and tables:  # Under torchrun, only rank 0 has tables.
        print(report.to_json(tables, where))
    if plot:
        report.plot_roofline(tables, plot)
