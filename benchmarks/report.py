"""Prints saved results, as a run does or as Markdown tables."""

import argparse
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.job import OURS
from benchmarks.results import Result, Run, Summary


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
        f"refused by {', '.join(result.refusals)}" if result.refusals else "",
        *_notes(result),
    ]
    return " | ".join(filter(None, parts))


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def summary_table(run: Run) -> str:
    """A row per group, and below them whatever is missing from the figures."""

    def row(group: str, s: Summary) -> list[str]:
        is_single, share, memory = len(s.results) == 1, s.share_of_copy_rate, s.memory
        return [
            group,
            str(len(s.results)),
            f"{s.mean:.2f}x",
            "" if is_single else f"{s.worst.speed_up:.2f}x to {s.best.speed_up:.2f}x",
            "" if is_single else s.worst.case,
            "; ".join(s.best_peers[:2]),
            f"{share:.0%}" if share else "",
            f"{memory:.2g}x" if memory else "",
        ]

    header = ["Group", "Jobs", "Speed-up", "Range", "Worst case", "Best peer"]
    rows = (row(*named) for named in run.summaries().items())
    refused = Counter((r.group, name) for r in run.results for name in r.refusals)
    notes = [f"- Failed: {failure.name}: {failure.reason}" for failure in run.failures]
    notes += [
        f"- {name} refused {n} of the jobs in {group}" for (group, name), n in refused.items()
    ]
    table = _table([*header, "Of the copy rate", "Memory"], rows)
    return f"{table}\n\n" + "\n".join(notes) if notes else table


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


def _selected(run: Run, jobs: re.Pattern[str], peers: re.Pattern[str]) -> Run:
    results = [
        replace(result, peers={k: time for k, time in result.peers.items() if peers.search(k)})
        for result in run.results
        if jobs.search(result.name)
    ]
    return replace(run, results=results)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN.json")
    add("--only", type=regex, default="", metavar="REGEX", help="the jobs so named")
    add("--peers", type=regex, default="", metavar="REGEX", help="compare with these peers alone")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--summary", action="store_true", help="only the table of groups")
    form.add_argument("--markdown", action="store_true", help="the jobs as a table too")
    args = parser.parse_args()
    for saved in map(Run.load, args.runs):
        run = _selected(saved, args.only, args.peers)
        jobs = job_table(run) if args.markdown else "\n".join(map(job_line, run.results))
        print(run.machine, *([] if args.summary else [jobs]), summary_table(run), sep="\n\n")


if __name__ == "__main__":
    main()
