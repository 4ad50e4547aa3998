"""Measured figures, their summary by group, and their JSON files. Times are in milliseconds."""

import json
import statistics
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.job import OURS


@dataclass(frozen=True)
class Result:
    group: str
    case: str
    ours: float
    peers: dict[str, float]
    baselines: dict[str, float]
    floor: float | None  # The job's least traffic, at the machine's copy rate.
    peak_bytes: dict[str, int]
    refusals: dict[str, str]
    # On CUDA, the name and time of each kernel, copy and fill that a call of each route launches.
    launches: dict[str, list[tuple[str, float]]] = field(default_factory=dict)

    def kernel_time(self, route: str) -> float:
        return sum(time for _, time in self.launches[route])

    @property
    def name(self) -> str:
        return f"{self.group} {self.case}"

    @property
    def best_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def speed_up(self) -> float:
        return self.peers[self.best_peer] / self.ours


@dataclass(frozen=True)
class Failure:
    name: str
    reason: str


@dataclass(frozen=True)
class Summary:
    """Of one group. Means are geometric."""

    results: list[Result]

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(result.speed_up for result in self.results)

    @property
    def worst(self) -> Result:
        return min(self.results, key=lambda result: result.speed_up)

    @property
    def best(self) -> Result:
        return max(self.results, key=lambda result: result.speed_up)

    @property
    def best_peers(self) -> list[str]:
        """Those that are fastest in some job, the most frequent first."""
        return [name for name, _ in Counter(r.best_peer for r in self.results).most_common()]

    @property
    def share_of_copy_rate(self) -> float | None:
        shares = [result.floor / result.ours for result in self.results if result.floor]
        return statistics.geometric_mean(shares) if shares else None

    @property
    def memory(self) -> float | None:
        """Our peak, over that of the peer that needs the least."""
        shares = [
            max(1, r.peak_bytes[OURS]) / max(1, min(r.peak_bytes[name] for name in r.peers))
            for r in self.results
            if r.peak_bytes
        ]
        return statistics.geometric_mean(shares) if shares else None


@dataclass(frozen=True)
class Run:
    machine: str
    results: list[Result] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    def summaries(self) -> dict[str, Summary]:
        """Of each group that has peers."""
        summaries: dict[str, Summary] = {}
        for result in self.results:
            if result.peers:
                summaries.setdefault(result.group, Summary([])).results.append(result)
        return summaries

    def save(self, path: Path) -> None:
        """Leaves a whole file, even if the process is killed meanwhile."""
        draft = path.with_name(f"{path.name}.tmp")
        draft.write_text(json.dumps(self, default=vars) + "\n")
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Run":
        saved = json.loads(path.read_text())
        results = [Result(**result) for result in saved["results"]]
        return cls(saved["machine"], results, [Failure(**f) for f in saved.get("failures", ())])
