"""Benchmark results, and their output as tables, JSON or a roofline plot."""

import contextlib
import json
import math
import platform
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from ..backends import CPU, backend_for
from .measure import read_job, time_jobs

# Each JSON key's heading and number format. A table shows the keys that its rows have.
_COLUMNS = {
    "job": ("job", ""),
    "engine": ("engine", ""),
    "kernel": ("kernel", ""),
    "format": ("format", ""),
    "weights": ("weights", ""),
    "policy": ("policy", ""),
    "activations": ("activations", ""),
    "mode": ("mode", ""),
    "groups": ("groups", "d"),
    "threads": ("threads", "d"),
    "rows": ("rows", "d"),
    "n": ("n", "d"),
    "k": ("k", "d"),
    "tokens_per_s": ("tokens/s", ".1f"),
    "seconds": ("seconds", ".3f"),
    "idle_seconds": ("idle, seconds", ".3f"),
    "megabytes": ("memory, MB", ",.0f"),
    "microseconds": ("µs", ",.1f"),
    "kilobytes": ("kB sent", ",.0f"),
    "gb_per_s": ("GB/s", ".1f"),
    "gop_per_s": ("GOP/s", ".0f"),
    "tflops": ("TFLOPS", ".3f"),
    "quantize_microseconds": ("quantize x, µs", ",.0f"),
    "quantize_gb_per_s": ("quantize GB/s", ".2f"),
    "over_read": ("× read", ".2f"),
    "over_copy": ("× copy", ".2f"),
    "dequantize_gb_per_s": ("dequantize GB/s", ".2f"),
    "over_cast": ("× cast", ".2f"),
    "sqnr_db": ("SQNR dB", ".2f"),
    "diff": ("diff", ".5f"),
    "over_llama_cpp": ("× llama.cpp", ".2f"),
    "over_kt_kernel": ("× kt-kernel", ".2f"),
    "over_no_adapter": ("× no adapter", ".2f"),
    "time_over_parts": ("× parts' time", ".2f"),
    "memory_over_parts": ("× parts' memory", ".2f"),
    "over_transformers": ("× transformers", ".2f"),
    "over_fp8": ("× FP8", ".2f"),
    "over_float32": ("× float32", ".2f"),
    "over_bfloat16": ("× bf16", ".2f"),
}


@dataclass
class Table:
    title: str
    notes: list[str] = field(default_factory=list)
    rows: list[dict[str, Any]] = field(default_factory=list)

    def add(self, **values: Any) -> None:
        """Adds a row. None, and the infinite SQNR of an exact result, leave their cells empty."""
        self.rows.append({k: v for k, v in values.items() if v is not None and v != math.inf})


def machine(device: torch.device) -> dict[str, str]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    facts = {
        "machine": f"{platform.system()} {name}",
        "kernels": backend_for(device).describe(device),
    }
    for name in ("microscale", "torch", "triton", "llama-cpp-python", "torchao"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[name] = metadata.version(name)
    return facts


def to_json(tables: Iterable[Table], device: torch.device, **more: Any) -> str:
    return json.dumps({**machine(device), **more, "tables": list(map(vars, tables))}, indent=1)


def from_json(text: str) -> list[Table]:
    return [Table(**table) for table in json.loads(text)["tables"]]


def print_table(table: Table) -> None:
    import rich.box
    import rich.console
    import rich.table

    keys = [key for key in _COLUMNS if any(key in row for row in table.rows)]
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for key in keys:
        heading, style = _COLUMNS[key]
        grid.add_column(heading, justify="right" if style else "left", no_wrap=True)
    for row in table.rows:
        grid.add_row(*(format(row[key], _COLUMNS[key][1]) if key in row else "" for key in keys))
    # A narrow terminal should wrap the lines, not cut digits off the figures.
    console = rich.console.Console(width=200, markup=False, highlight=False)
    console.print(table.title, grid, *table.notes, "", sep="\n")


def plot_roofline(tables: Iterable[Table], path: Path) -> None:
    """Plots operations per second against arithmetic intensity, with the bandwidth ceiling."""
    from matplotlib.figure import Figure

    job, nbytes = read_job()
    read_gb_per_s = nbytes / time_jobs([job], 0.5)[0] / 1e9
    series: dict[str, list[tuple[float, float]]] = {}
    for table in tables:
        for row in table.rows:
            if "gop_per_s" in row and "gb_per_s" in row:
                parts = [row.get(key) for key in ("kernel", "weights", "activations", "mode")]
                point = (row["gop_per_s"] / row["gb_per_s"], row["gop_per_s"])
                series.setdefault(" ".join(filter(None, parts)), []).append(point)

    figure = Figure(figsize=(10, 5.5), layout="constrained")
    axes = figure.subplots()
    for index, (label, points) in enumerate(series.items()):
        line = "-" if label.startswith("microscale") else "--"
        axes.plot(*zip(*sorted(points), strict=True), line + "os^"[index // 10 % 3], label=label)
    top = 1.5 * max(y for points in series.values() for _, y in points)
    least = min(x for points in series.values() for x, _ in points)
    ceiling = f"memory: {read_gb_per_s:.0f} GB/s"
    axes.plot([least, top / read_gb_per_s], [least * read_gb_per_s, top], "k:", label=ceiling)
    axes.set(xscale="log", yscale="log", xlabel="operations per byte", ylabel="GOP/s")
    axes.set_title(machine(CPU)["kernels"])
    axes.grid(alpha=0.3, which="both")
    figure.legend(loc="outside right upper", fontsize="small")
    figure.savefig(path, dpi=110)
