"""The --plot option: checking its path, and the plot of `microscale compare`."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..accuracy.comparison import Comparison


def check_plot(plot: Path) -> None:
    if plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir():
        raise ValueError(
            f"--plot is {plot}, but must be a .png, .svg or .pdf in an existing folder"
        )
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib; run `pip install matplotlib`")


def plot_size_against_kl(results: "list[Comparison]", title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for result in results:
        label = Path(result.name).name.removesuffix(".toml").replace("$", r"\$")
        point = (result.bytes / 1e6, result.kl, result.kl_standard_error)
        # matplotlib hides a label that starts with an underscore, so a space comes first.
        axes.errorbar(*point, fmt="o", capsize=3, label=f" {label}")
    axes.legend()
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="size in memory, MB", ylabel="mean KL from the original")
    axes.set_yscale("log" if all(result.kl > 0 for result in results) else "linear")
    axes.grid(True, which="both", alpha=0.25)
    figure.savefig(path, dpi=110)
