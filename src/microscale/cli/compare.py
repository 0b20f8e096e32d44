"""`microscale compare`."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..display import aligned, size_text
from . import options
from .plots import check_plot, plot_size_against_kl

if TYPE_CHECKING:
    from ..accuracy.comparison import Comparison


def compare(
    model: Annotated[
        str, typer.Argument(help="The original: a Hub name, a folder or a GGUF file.")
    ],
    candidates: Annotated[list[str], typer.Argument(help="Recipes, or saved models.")],
    text: Annotated[
        Path | None, typer.Option(help="A text file; without one, the model writes some.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="Use only the start of the text.")
    ] = None,
    layers: Annotated[bool, typer.Option("--layers", help="Add each weight's SQNR.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Also draw size against KL here.")] = None,
    as_json: options.Json = False,
    activation_format: options.ActivationFormat = None,
    kv_cache_format: options.KvCacheFormat = None,
    requantize: options.Requantize = False,
    device: options.Device = "cpu",
    experts_device: options.ExpertsDevice = None,
    revision: options.Revision = None,
    token: options.Token = None,
    cache_dir: options.CacheDir = None,
) -> None:
    """Measure what each candidate loses against the original."""
    if plot:
        check_plot(plot)

    from ..accuracy.comparison import run_comparison
    from ..checkpoints import HubOptions
    from .progress import progress_stages, quiet_libraries

    quiet_libraries()
    hub = HubOptions(revision, token, cache_dir)
    settings = (text, max_tokens, layers, device, activation_format, requantize, hub)
    with progress_stages() as stages:
        results = run_comparison(
            model, candidates, *settings, None, stages, kv_cache_format, experts_device
        )
    if as_json:
        print(json.dumps([dataclasses.asdict(result) for result in results], indent=2))
    else:
        print(_table(results) + (f"\n\n{_layer_table(results)}" if layers else ""))
    if plot:
        plot_size_against_kl(results, Path(model).name, plot)


def _table(results: "list[Comparison]") -> str:
    def optional(value: float | None, style: str) -> str:
        return "-" if value is None else format(value, style)

    head = ["candidate", "size", "bits", "KL", "±", "KL p99", "perplexity", "same top"]
    rows = [[*head, "rerouted", "tokens/s"]] + [
        [
            r.name,
            size_text(r.bytes),
            f"{r.bits_per_weight:.2f}",
            *(f"{value:.4f}" for value in (r.kl, r.kl_standard_error, r.kl_p99)),
            f"{r.perplexity:.3f}",
            f"{r.same_top_token:.1%}",
            optional(r.routing_changed, ".1%"),
            optional(r.tokens_per_second, ".1f"),
        ]
        for r in results
    ]
    first = results[0]
    footer = (
        f"On {first.tokens:,} tokens. The original's perplexity is {first.original_perplexity:.3f}."
    )
    legend = "Sizes are in memory, ± is KL's standard error, and rerouted counts changed experts."
    lines = [aligned(rows, left=1), footer, legend]
    if towers := max(r.tower_bytes for r in results):
        lines.append(f"Sizes are the text model's. Its towers take up to {size_text(towers)} more.")
    if expanded := [r.name for r in results if r.is_expanded]:
        names = ", ".join(expanded)
        lines.append(f"Run as floats, so not timed, and with the size as stored: {names}.")
    return "\n".join(lines)


def _layer_table(results: "list[Comparison]") -> str:
    columns = [result.layer_sqnr or {} for result in results]
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [[name, *(f"{c[name]:.1f}" if name in c else "-" for c in columns)] for name in names]
    return aligned([["SQNR, dB", *(result.name for result in results)], *rows], left=1)
