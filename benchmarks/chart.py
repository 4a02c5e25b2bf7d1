"""Draw the results of `python -m benchmarks.table --json FILE` as docs/benchmarks.png."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def main(path):
    rows = json.loads(Path(path).read_text())[::-1]
    figure, axes = plt.subplots(figsize=(9, 5), layout="constrained")
    ratios = [row["ratio"] for row in rows]
    colors = ["#2a6f97" if ratio >= 1 else "#c1121f" for ratio in ratios]
    bars = axes.barh([row["work"] for row in rows], [r - 1 for r in ratios], left=1, color=colors)
    labels = [f"{row['ratio']:.1f}× {row['peer'].split('(')[0]}" for row in rows]
    for bar, ratio, label in zip(bars, ratios, labels, strict=True):
        axes.text(max(ratio, 1) * 1.03, bar.get_center()[1], label, va="center", fontsize=9)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlim=(0.85, 3 * max(ratios)))
    axes.set_xlabel("times as fast as the fastest accurate alternative, on two CPU cores")
    axes.set_xticks([1, 2, 3, 5, 10, 20], ["1", "2", "3", "5", "10", "20"])
    axes.minorticks_off()
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig("docs/benchmarks.png", dpi=100)


if __name__ == "__main__":
    main(sys.argv[1])
