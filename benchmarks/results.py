"""Measured figures, their summary by group, and their JSON files. Times are in milliseconds."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path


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
class Summary:
    jobs: int
    mean: float  # Geometric.
    worst: Result


@dataclass(frozen=True)
class Run:
    machine: str
    results: list[Result] = field(default_factory=list)

    def summaries(self) -> dict[str, Summary]:
        """The speed-ups of each group that has peers."""
        groups: dict[str, list[Result]] = {}
        for result in self.results:
            if result.peers:
                groups.setdefault(result.group, []).append(result)
        return {
            group: Summary(
                len(results),
                statistics.geometric_mean(result.speed_up for result in results),
                min(results, key=lambda result: result.speed_up),
            )
            for group, results in groups.items()
        }

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Run":
        saved = json.loads(path.read_text())
        return cls(saved["machine"], [Result(**result) for result in saved["results"]])
