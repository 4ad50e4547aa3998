"""Graph files, as people really save them."""

import numpy as np
import pytest
import scipy.sparse

from examples.graph_data import load_graph

pytestmark = pytest.mark.wiring

LINKS = np.array([[0, 1, 0, 1], [1, 0, 1, 0], [0, 1, 0, 0], [1, 0, 0, 0]])


def csr_arrays(matrix, prefix=""):
    matrix = scipy.sparse.csr_array(matrix)
    return {prefix + key: getattr(matrix, key) for key in ("indptr", "indices", "data", "shape")}


ARRAYS = csr_arrays(LINKS) | csr_arrays(np.eye(4), "feat_")
ARRAYS |= {"labels": [0, 1, 1, 0], "train_idx": [1], "val_idx": [0], "test_idx": [2, 3]}


@pytest.mark.parametrize(
    "adjacency",
    [
        csr_arrays(np.triu(LINKS)),
        csr_arrays(np.tril(LINKS)) | {"data": None},
        csr_arrays(LINKS + np.eye(4)),
        {"indptr": [0, 3, 4, 4, 5], "indices": [3, 1, 1, 2, 0], "data": None},
        {"indptr": [0, 3, 4, 4, 4], "indices": [1, 2, 3, 2], "data": [1.0, 0.0, 1.0, 1.0]},
    ],
    ids=["upper", "lower", "self-loops", "repeats", "stored zero"],
)
def test_each_link_counts_once_in_each_direction(write_npz, adjacency):
    assert load_graph(write_npz(ARRAYS | adjacency)).adjacency.to_dense().tolist() == LINKS.tolist()


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_a_mask_selects_its_nodes(write_npz, dtype):
    graph = load_graph(write_npz(ARRAYS | {"test_idx": np.array([0, 0, 1, 1], dtype)}))
    assert graph.test.tolist() == [2, 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"test_idx": [2, 1]}, "node 1 is in both train_idx and test_idx"),
        ({"val_idx": [1, 0, 0, 1]}, "node 3 is in both val_idx and test_idx"),
        ({"test_idx": [0, 1, 1]}, "test_idx lists node 1 more than once"),
        ({"test_idx": [0, 0, 0, 0]}, "test_idx is a mask that selects no node"),
        ({"test_idx": ["a", "b", "c", "d"]}, "test_idx is .*expected some integers"),
        ({"feat_data": [1j, 1, 1, 1]}, "feat_data is complex128"),
    ],
)
def test_a_bad_file_names_the_cause(write_npz, change, message):
    with pytest.raises(ValueError, match=message):
        load_graph(write_npz(ARRAYS | change))
