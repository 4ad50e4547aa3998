"""docs/frameworks.md, run under torchrun with the real libraries."""

from importlib.util import find_spec

import pytest
import torch

from paddle_ops import nn, optim
from tests.distributed.world import torchrun
from tests.optim.cases import assert_identical
from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.wiring

# The page says that its recipe for Accelerate also serves sharded tables.
SHARD_UNDER_ACCELERATE = {
    "model = new_model().to(accelerator.device)": "model = ShardedRegression().model",
    "distributed.TableSync(model)": "distributed.shard_tables(model[0])",
}
SAVE_RESULTS = """
trained = [[regression, copied, resumed], [large, model]]
whole = lambda p: p.full_tensor() if hasattr(p, "full_tensor") else p
results = [[list(map(whole, m.state_dict().values())) for m in models] for models in trained]
torch.save(results, f"rank{dist.get_rank()}.pt")
dist.barrier()
"""


def train_plainly(model, data):
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    for ids, target in torch.utils.data.DataLoader(data, 16):
        torch.nn.functional.mse_loss(model(ids), target).backward()
        assert optim.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        optimizer.step()
        optimizer.zero_grad()
    return list(model.state_dict().values())


@pytest.mark.skipif(
    not (find_spec("lightning") and find_spec("accelerate")), reason="needs the test extra"
)
def test_two_ranks_train_as_a_plain_loop_does(tmp_path):
    sources = list(blocks(ROOT / "docs" / "frameworks.md", "python"))
    (again,) = (source for source in sources if "Accelerator(" in source)
    for old, new in SHARD_UNDER_ACCELERATE.items():
        assert old in again
        again = again.replace(old, new)
    (tmp_path / "page.py").write_text("\n".join([*sources, "copied = model", again, SAVE_RESULTS]))
    torchrun(2, tmp_path, "page.py")
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert_identical(first, second)

    exec(sources[0], page := {})
    small = page["new_model"]()
    head = torch.nn.Linear(80, 1)  # The page draws its values before the tables'.
    large = torch.nn.Sequential(nn.EmbeddingBagCollection([1000] * 5, 16), head)
    for results, model in zip(first, (small, large)):
        torch.testing.assert_close(results, [train_plainly(model, page["data"])] * len(results))
