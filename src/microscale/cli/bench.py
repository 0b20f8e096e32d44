"""`microscale bench`."""

import enum
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from . import options
from .plots import check_plot

if TYPE_CHECKING:
    from ..bench.report import Table
    from ..bench.subject import Options

_ROWS = ("prefill", "decode", "long", "batch", "lora")
_GENERATING = ("generate", "arrivals", "mixed")


class Benchmark(enum.StrEnum):
    codec = "codec"
    linear = "linear"
    grouped = "grouped"
    moe = "moe"
    dispatch = "dispatch"
    generate = "generate"
    arrivals = "arrivals"
    mixed = "mixed"
    rollout = "rollout"


class LlamaCpp(enum.StrEnum):
    best = "best"
    flash = "flash"
    plain = "plain"
    none = "none"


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
    model: Annotated[
        str | None, typer.Option(help="For generate, arrivals, mixed, rollout.")
    ] = None,
    recipe: Annotated[
        list[str] | None,
        typer.Option(help="With a model; repeatable. llama.cpp runs the first."),
    ] = None,
    activation_format: Annotated[
        str | None,
        typer.Option(help="With a model: mxint8 by default, but 'none' (exact) for rollout."),
    ] = None,
    config: Annotated[
        str | None,
        typer.Option(help="In place of --model, random weights for a config.json or a model_type."),
    ] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="Cut --config to this depth.")] = None,
    keep: Annotated[
        Path | None, typer.Option(help="A folder in which --config's file is kept and reused.")
    ] = None,
    rows: Annotated[
        str | None, typer.Option(help=f"For generate, some of {','.join(_ROWS)}.")
    ] = None,
    llama_cpp: Annotated[
        LlamaCpp | None,
        typer.Option(help="Try llama.cpp with flash attention, without, both (best), or not."),
    ] = None,
) -> None:
    """Measure error and speed, beside PyTorch and, where installed, llama.cpp and torchao."""
    if published and benchmark not in (Benchmark.linear, Benchmark.grouped):
        raise ValueError(f"{benchmark} has no published sweep; linear and grouped have")
    for given, users in (
        ({"--model": model, "--recipe": recipe}, (*_GENERATING, "rollout")),
        ({"--activation-format": activation_format}, (*_GENERATING, "rollout")),
        ({"--config": config, "--layers": layers, "--keep": keep}, _GENERATING),
        ({"--llama-cpp": llama_cpp}, ("generate", "arrivals")),
        ({"--rows": rows}, ("generate",)),
    ):
        if benchmark not in users and (used := [name for name in given if given[name]]):
            raise ValueError(f"{used[0]} is for {', '.join(users)}, not {benchmark}")
    if config and model:
        raise ValueError("give --model or --config, not both")
    if (layers or keep) and not config:
        raise ValueError("--layers and --keep are for random weights; give --config as well")
    if len(recipe or ()) > 1 and (config or benchmark in ("arrivals", "mixed")):
        raise ValueError("--config, arrivals and mixed take one --recipe")
    if len({Path(name).stem for name in recipe or ()}) < len(recipe or ()):
        raise ValueError("two --recipe values have the same name; rename one")
    chosen = tuple(row.strip() for row in rows.split(",")) if rows else ()
    if unknown := [row for row in chosen if row not in _ROWS]:
        raise ValueError(f"--rows has {unknown[0]!r}, but the rows are {', '.join(_ROWS)}")
    if plot:
        if benchmark not in ("linear", "grouped", "moe") or device != "cpu":
            raise ValueError("--plot draws the roofline of linear, grouped or moe on the cpu only")
        check_plot(plot)

    from ..backends import kernel_device
    from ..bench import codec, dispatch, matmul, report
    from ..checkpoints import means_exact
    from .progress import quiet_libraries

    quiet_libraries()
    where = kernel_device(device)
    name = activation_format or ("none" if benchmark is Benchmark.rollout else "mxint8")
    activations = None if means_exact(name) else name
    if benchmark in _GENERATING:
        from ..bench.subject import Options

        subject = (model, config, layers, keep, tuple(recipe or ()), activations, str(where))
        results = _generating(benchmark, Options(*subject, str(llama_cpp or "best"), chosen, quick))
    elif benchmark is Benchmark.rollout:
        from ..bench import rollout

        results = rollout.run(model, recipe or [], activations, where, quick)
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


def _generating(benchmark: Benchmark, chosen: "Options") -> "Iterator[Table]":
    from ..bench.subject import open_subject
    from .progress import progress_stages

    run = importlib.import_module(f"..bench.{benchmark}", __package__).run
    with progress_stages() as stages, open_subject(chosen, stages) as subject:
        tables = list(run(subject, stages))
    yield from tables
