"""Prints saved results, as a run does or as Markdown tables."""

import argparse
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.job import OURS
from benchmarks.results import Result, Run


def _duration(milliseconds: float) -> str:
    if milliseconds < 0.1:
        return f"{milliseconds * 1e3:.1f} us"
    return f"{milliseconds:.{3 if milliseconds < 10 else 1}f} ms"


def _notes(result: Result) -> Iterator[str]:
    for name, time in result.baselines.items():
        excess = f"{'+' if result.ours >= time else '-'}{_duration(abs(result.ours - time))}"
        yield f"{name} {_duration(time)} (ours takes {result.ours / time:.2f}x, {excess})"
    if result.peak_bytes:
        peaks = (f"{name} {size / 1e6:.1f}" for name, size in result.peak_bytes.items())
        yield f"peak MB: {', '.join(peaks)}"


def _on_gpu(result: Result, route: str) -> str:
    """What is left of the wall time after this is the host's cost."""
    if route not in result.launches:
        return ""
    return f" (GPU {_duration(result.kernel_time(route))} in {len(result.launches[route])})"


def job_line(result: Result) -> str:
    ratio = f"{result.speed_up:.2f}x" if result.peers else ""
    ranked = sorted(result.peers.items(), key=lambda peer: peer[1])
    peers = [f"{name} {_duration(time)}{_on_gpu(result, name)}" for name, time in ranked]
    parts = [
        f"{result.name:52} {ratio:>7}  ours {_duration(result.ours):>9}{_on_gpu(result, OURS)}",
        f"floor {_duration(result.floor)}" if result.floor else "",
        ", ".join(peers),
        f"refused by {len(result.refusals)} more" if result.refusals else "",
        *_notes(result),
    ]
    return " | ".join(filter(None, parts))


def summary_lines(run: Run) -> Iterator[str]:
    for group, summary in run.summaries().items():
        yield (
            f"{group:28} geometric mean {summary.mean:5.2f}x of {summary.jobs:2}, "
            f"worst {summary.worst.speed_up:5.2f}x ({summary.worst.case})"
        )


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def summary_table(run: Run) -> str:
    rows = (
        [group, str(s.jobs), f"{s.mean:.2f}x", f"{s.worst.speed_up:.2f}x", s.worst.case]
        for group, s in run.summaries().items()
    )
    return _table(["Group", "Jobs", "Geometric mean", "Worst", "Worst case"], rows)


def job_table(run: Run) -> str:
    def row(result: Result) -> list[str]:
        versus = ["", ""]
        if result.peers:
            best = result.best_peer
            versus = [f"{best}, {_duration(result.peers[best])}", f"{result.speed_up:.2f}x"]
        return [result.name, _duration(result.ours), *versus, "; ".join(_notes(result))]

    return _table(["Job", "Ours", "Best stock route", "Speed-up", "Notes"], map(row, run.results))


def regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from error


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN.json")
    parser.add_argument("--only", type=regex, default="", metavar="REGEX", help="job names")
    parser.add_argument("--markdown", action="store_true")
    args = parser.parse_args()
    for saved in map(Run.load, args.runs):
        run = Run(saved.machine, [r for r in saved.results if args.only.search(r.name)])
        if args.markdown:
            print(run.machine, summary_table(run), job_table(run), sep="\n\n", end="\n\n")
        else:
            print(run.machine, *map(job_line, run.results), "", *summary_lines(run), sep="\n")


if __name__ == "__main__":
    main()
