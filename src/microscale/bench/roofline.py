"""A benchmark's results against the memory ceiling."""

from collections.abc import Iterable
from pathlib import Path

import torch

from .report import Table, machine


def plot_roofline(tables: Iterable[Table], read_gb_per_s: float, path: Path) -> None:
    """Operations per second against operations per byte, under the memory ceiling."""
    from matplotlib.figure import Figure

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
    axes.set_title(machine(torch.device("cpu"))["kernels"])
    axes.grid(alpha=0.3, which="both")
    figure.legend(loc="outside right upper", fontsize="small")
    figure.savefig(path, dpi=110)
