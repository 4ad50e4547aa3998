"""docs/frameworks.md, run under torchrun with the real libraries."""

from importlib.util import find_spec

import pytest
import torch

from paddle_ops import optim
from tests.distributed.world import torchrun
from tests.optim.cases import assert_identical
from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.wiring

SAVE_RESULTS = """
trained = {"lightning": regression, "accelerate": model, "fully_shard": resumed}
whole = lambda p: (p.full_tensor() if hasattr(p, "full_tensor") else p).detach()
results = {name: list(map(whole, m.parameters())) for name, m in trained.items()}
torch.save(results, f"rank{dist.get_rank()}.pt")
dist.barrier()
"""


@pytest.mark.skipif(
    not (find_spec("lightning") and find_spec("accelerate")), reason="needs the test extra"
)
def test_two_ranks_train_as_a_plain_loop_does(tmp_path):
    sources = list(blocks(ROOT / "docs" / "frameworks.md", "python"))
    (tmp_path / "page.py").write_text("\n".join([*sources, SAVE_RESULTS]))
    torchrun(2, tmp_path, "page.py")
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert_identical(first, second)

    exec(sources[0], page := {})
    model = page["new_model"]()
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    for ids, target in torch.utils.data.DataLoader(page["data"], 16):
        page["mse"](model(ids), target).backward()
        assert optim.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(first, {name: list(model.parameters()) for name in first})
