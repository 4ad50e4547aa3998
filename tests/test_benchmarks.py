import multiprocessing
import os
import sys
import time
from importlib import import_module

import numpy as np
import pytest
import scipy.sparse
import torch

from benchmarks import __main__ as command
from benchmarks import matrices, report, worker
from benchmarks.check import check
from benchmarks.families import rows, tables
from benchmarks.job import Job, Setup, compiled
from benchmarks.results import Result, Run

pytestmark = pytest.mark.wiring


class Small(Setup):
    def size(self, cpu, cuda):
        return cpu // 256


def assert_every_route_agrees(job):
    agrees, line = check(job)
    assert agrees and "refuses" not in line, line


@pytest.fixture
def without_inductor(monkeypatch):
    """Compiled routes are still traced as one graph, but no C++ is built."""
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **kw: compile(f, backend="eager", **kw))


@pytest.mark.parametrize(
    ("family", "group"),
    [
        ("row_conv", ""),
        ("conv", "sequence_conv"),
        ("softmax", ""),
        ("pooling", "max"),
        ("attention", ""),
    ],
)
def test_compiled_peers_agree(without_inductor, family, group):
    for job in import_module(f"benchmarks.families.{family}").jobs(Small("cpu")):
        assert any("compiled" in name for name in job.peers) or not job.group.startswith(group)
        assert_every_route_agrees(job)


def test_each_job_is_compiled_for_its_own_shapes(monkeypatch):
    shapes, compile = [], torch.compile

    def backend(graph, inputs):
        shapes.append([x.shape for x in inputs])
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **kw: compile(f, backend=backend, **kw))
    sizes = range(2, 4 + torch._dynamo.config.recompile_limit)
    for size in sizes:
        compiled(lambda x: x + 1)(torch.ones(size))
    assert shapes == [[(size,)] for size in sizes]


def test_steps_by_hand_agree_and_keep_their_state(monkeypatch):
    monkeypatch.setattr(rows, "BAGS", 16)
    for job in rows.jobs(Small("cpu")):
        if job.group.endswith("step"):
            assert {name.startswith("by hand") for name in job.peers} == {True, False}
        assert_every_route_agrees(job)
        job.peers.pop("SparseAdam", None)  # Only its first step equals Adam's.
        assert_every_route_agrees(job)


def test_many_tables_agree_after_an_update(monkeypatch):
    monkeypatch.setattr(tables, "BATCHES", [(8, 1), (8, 3)])
    for job in tables.jobs(Small("cpu")):
        assert_every_route_agrees(job)
        del job.peers["torch.nn"]  # Its accumulators are not per row.
        assert_every_route_agrees(job)


def test_squares_agree():
    jobs = list(worker.jobs_of("squares", Small("cpu")))
    assert jobs
    for job in jobs:
        assert_every_route_agrees(job)


def test_graph_layers_agree(monkeypatch):
    pytest.importorskip("torch_geometric")
    monkeypatch.setattr(torch, "compile", lambda model, **options: model)
    for job in import_module("benchmarks.families.graph_layers").jobs(Small("cpu")):
        assert_every_route_agrees(job)


@pytest.fixture
def pattern(monkeypatch):
    monkeypatch.setattr(matrices, "FEWEST_ENTRIES", 10)
    return scipy.sparse.csr_matrix(np.random.default_rng(0).random((6, 8)) < 0.5, dtype=float)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia", None])
def test_matrix_is_read_in_its_own_format(tmp_path, pattern, layout):
    if layout:
        scipy.sparse.save_npz(tmp_path / "m.npz", pattern.asformat(layout))
    else:
        np.savez(tmp_path / "m.npz", indptr=pattern.indptr, indices=pattern.indices, shape=(6, 8))
    ((name, read),) = matrices.real(Setup("cpu", tmp_path))
    assert (name, read.layout) == ("m", torch.sparse_csr)
    assert np.array_equal(read.to_dense(), pattern.toarray())


@pytest.mark.parametrize("symmetric", [False, True])
def test_a_generated_graph_has_its_edges_and_skewed_degrees(symmetric):
    graph = matrices.power_law(Setup("cpu"), 500, 10_000, symmetric=symmetric)
    dense = graph.to_dense()
    assert 10_000 <= dense.count_nonzero() == len(graph.values()) < 10_200
    assert torch.equal(dense, dense.T) == symmetric
    assert dense.sum(1).max() > 10 * dense.sum(1).median()


def test_a_large_graph_is_made_only_for_the_jobs_that_are_asked_for(monkeypatch, capsys):
    made, power_law = [], matrices.power_law

    def tiny(setup, nodes, edges):
        made.append(edges)
        return power_law(setup, 50, 200)

    monkeypatch.setattr(matrices, "power_law", tiny)
    command.main(["cpu", "large", "--check", "--only", "spmm.* 2M edges n=32", "--without", "bag"])
    (line,) = capsys.readouterr().out.splitlines()
    assert made == [2_000_000] and "torch.sparse" in line and "bag" not in line
    with pytest.raises(SystemExit, match="no job's name matches"):
        command.main(["cpu", "large", "--check", "--only", "nothing"])
    assert made == [2_000_000]


def test_each_skipped_file_is_named_once(tmp_path, pattern, capsys):
    scipy.sparse.save_npz(tmp_path / "small.npz", pattern[:1])
    pattern.indices[0] = 1 << 30
    scipy.sparse.save_npz(tmp_path / "out_of_range.npz", pattern.T)
    np.savez(tmp_path / "no_matrix.npz", user=[1])
    (tmp_path / "empty.npz").touch()
    for _ in range(2):
        assert not matrices.real(Setup("cpu", tmp_path))
    notes = capsys.readouterr().out
    assert all(notes.count(f"Skipping {path.name}") == 1 for path in tmp_path.iterdir())


@pytest.fixture
def without_extras(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("matplotlib", "torch_geometric"):
        monkeypatch.setitem(sys.modules, name, None)


@pytest.fixture
def forked(monkeypatch):
    """A forked child sees the jobs that a test has planted."""
    monkeypatch.setattr(worker, "PROCESSES", multiprocessing.get_context("fork"))
    monkeypatch.setattr(command, "copy_rate", lambda setup: 1e6)


def test_a_family_that_raises_crashes_or_hangs_loses_no_other(forked, monkeypatch, tmp_path):
    def jobs_of(family, setup):
        yield Job(family, "before", list, {"peer": dict})
        if family == "rows":
            yield Job(family, "wrong", lambda: 1 / 0)
            yield Job(family, "after", list)
            raise IndexError("list index out of range")
        if family == "large":
            os._exit(7)
        if family == "conv":
            time.sleep(60)

    monkeypatch.setattr(worker, "jobs_of", jobs_of)
    monkeypatch.setattr(worker, "MOST_QUICK_SECONDS", 2)
    path = tmp_path / "run.json"
    with pytest.raises(SystemExit, match="failed: rows wrong"):
        command.main(["cpu", "rows", "large", "conv", "widths", "--quick", "--json", str(path)])
    run = Run.load(path)
    names = ["rows before", "rows after", "large before", "conv before", "widths before"]
    assert [result.name for result in run.results] == names
    assert {failure.name: failure.reason for failure in run.failures} == {
        "rows wrong": "ZeroDivisionError: division by zero",
        "the rest of rows": "IndexError: list index out of range",
        "the rest of large": "its process ended with status 7",
        "the rest of conv": "a job took over 2 s",
    }


def test_the_summary_compares_with_the_best_peer_in_time_and_in_memory(
    monkeypatch, tmp_path, capsys
):
    peaks = {"ours": 10, "a": 80, "b": 40}
    results = [
        Result("g", "x", 1.0, {"a": 2.0, "b": 3.0}, {}, 0.5, peaks, {}),
        Result("g", "y", 1.0, {"a": 8.0, "b": 12.0}, {}, 0.5, peaks, {"c": "no"}),
    ]
    Run("machine", results).save(tmp_path / "run.json")
    for options, row in [
        ([], "4.00x | 2.00x to 8.00x | x | a"),
        (["--peers", "b"], "6.00x | 3.00x to 12.00x | x | b"),
    ]:
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "run.json"), "--summary", *options])
        report.main()
        out = capsys.readouterr().out
        assert f"| g | 2 | {row} | 50% | 0.25x |" in out and "c refused 1 of the jobs in g" in out


def test_run_without_torch_geometric_reports_the_rest(
    without_extras, forked, monkeypatch, tmp_path, capsys
):
    job = Job("tiny", "job", torch.get_num_threads, {"one": list, "other": dict})
    monkeypatch.setattr(rows, "jobs", lambda setup: [job])
    monkeypatch.setattr(command, "FAMILIES", ("graphs", "rows"))
    command.main(["cpu", "--json", "run.json"])
    out = capsys.readouterr().out
    assert "Skipping the family graphs" in out and "| tiny | 1 |" in out
    assert set(Run.load(tmp_path / "run.json").results[0].peers) == {"one", "other"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("overhead graphs", "needs torch_geometric"),
        ("overhead --chart c.svg", "needs matplotlib"),
        ("overhead --chart c.txt", "expected an .svg"),
        ("overhead --json .", "is a folder"),
        ("overhead --only (", "no regular expression"),
    ],
)
def test_bad_option_fails_before_timing(without_extras, capsys, options, message):
    with pytest.raises(SystemExit):
        command.main(["cpu", *options.split()])
    out, err = capsys.readouterr()
    assert not out and message in err


def test_empty_chart_fails_before_timing(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(command, "find_spec", lambda name: True)
    with pytest.raises(SystemExit, match="none of these jobs has a peer"):
        command.main(["cpu", "overhead", "--without", ".", "--chart", str(tmp_path / "c.svg")])
    assert not capsys.readouterr().out


def test_report_refuses_a_bad_pattern(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["report", "run.json", "--only", "("])
    with pytest.raises(SystemExit):
        report.main()
    assert "no regular expression" in capsys.readouterr().err
