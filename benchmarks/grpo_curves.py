"""Plots and tabulates runs of examples/grpo.py, whose logs are named like mxfp8-0.json.

python benchmarks/grpo_curves.py docs/grpo.png LOG...
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

SPAN = 5  # The reward is a moving average over this many steps.


def main(plot: str, *logs: str) -> None:
    runs = defaultdict(list)
    for path in sorted(map(Path, logs)):
        runs[path.stem.rpartition("-")[0]].append(json.loads(path.read_text(encoding="utf-8")))

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for number, (name, seeds) in enumerate(runs.items()):
        for seed, steps in enumerate(seeds):
            style = {"color": f"C{number}", "label": None if seed else name, "linewidth": 1.2}
            rewards = np.convolve([s["reward"] for s in steps], np.ones(SPAN) / SPAN, "valid")
            left.plot(range(SPAN, len(steps) + 1), rewards, **style)
            row = f"{name}, seed {seed}: reward {rewards[0]:.3f}, then {rewards[-1]:.3f}"
            if k3 := [s["rollout/k3_kl"] for s in steps if "rollout/k3_kl" in s]:
                right.semilogy(range(1, len(k3) + 1), k3, **style)
                row += f"; k3 {np.median(k3):.2g}, at most {max(k3):.2g}"
            print(row)
    left.set(xlabel="step", ylabel=f"reward, mean of {SPAN} steps")
    right.set(xlabel="step", ylabel="k3 mismatch")
    right.legend(*left.get_legend_handles_labels(), title="sampler", loc="center")
    for axes in (left, right):
        axes.grid(alpha=0.25)
    figure.savefig(plot, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
