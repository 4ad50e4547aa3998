"""Draws each group's speed-up over the best stock route, with a bar for each saved run."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from benchmarks.results import Run

# Text stays text and ids are fixed, so the file is small and changes only with its figures.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "paddle_ops", "font.size": 9}


@matplotlib.rc_context(STYLE)
def draw(runs: Sequence[Run], path: Path) -> None:
    groups = list(dict.fromkeys(group for run in runs for group in run.summaries()))
    if not groups:
        raise SystemExit("there is nothing to draw: no job in these runs has a peer")
    height = 1.2 + len(groups) * (0.08 + 0.14 * len(runs))
    figure = Figure((7.5, height), layout="constrained")
    axes = figure.subplots()
    thickness = 0.8 / len(runs)
    for number, run in enumerate(runs):
        summaries = run.summaries()
        places = [groups.index(group) + (number + 0.5) * thickness - 0.4 for group in summaries]
        means = [summary.mean for summary in summaries.values()]
        axes.barh(places, [mean - 1 for mean in means], thickness, left=1, label=run.machine)
        axes.plot([s.worst.speed_up for s in summaries.values()], places, "k|", markersize=6)
        for place, mean in zip(places, means):
            axes.text(1.04 * max(mean, 1), place, f"{mean:.2f}x", va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.use_sticky_edges = False
    axes.margins(x=0.1)
    axes.xaxis.set_major_locator(LogLocator(base=2))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("Speed-up over the best stock route (bar: geometric mean, tick: worst job)")
    axes.set_yticks(range(len(groups)), groups)
    axes.set_ylim(len(groups) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN.json")
    parser.add_argument("chart", type=Path, metavar="OUT.svg")
    args = parser.parse_args()
    draw([Run.load(path) for path in args.runs], args.chart)


if __name__ == "__main__":
    main()
