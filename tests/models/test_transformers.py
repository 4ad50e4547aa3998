"""Sparsified models of the transformers library, tiny and with random weights."""

import pytest
import torch
from torch.testing import assert_close

from paddle_ops import SparseMatrix, load_sparsified, nn, sparsify, to_stock
from tests.models.pruning import pruned, sparse_names

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.wiring

SIZES = {"vocab_size": 30, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8}
# The class, its sizes, and how many of its layers can be sparse. Each head is tied to an embedding.
MODELS = {
    "gpt2": ("GPT2LMHeadModel", {**SIZES, "bos_token_id": 0, "eos_token_id": 0}, 4),
    "bert": ("BertForMaskedLM", {**SIZES, "intermediate_size": 16}, 7),
    "t5": ("T5EncoderModel", {**SIZES, "d_ff": 16, "d_kv": 4}, 6),
}
IDS = torch.arange(10).view(2, 5)


def new_model(name):
    kind = getattr(transformers, MODELS[name][0])
    return kind(kind.config_class(**MODELS[name][1])).eval()


def assert_loads_alike(model, folder, **options):
    model.save_pretrained(folder, **options)
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_close(loaded(IDS)[0], model(IDS)[0])
    return loaded


@pytest.mark.parametrize("name", MODELS)
def test_sparsify_save_and_load(name, tmp_path):
    model = pruned(new_model(name))
    expected = model(IDS)[0]
    assert len(sparse_names(sparsify(model))) == MODELS[name][2]
    assert_close(model(IDS)[0], expected)
    assert model.get_output_embeddings() is None or (
        model.get_output_embeddings().weight is model.get_input_embeddings().weight
    )
    loaded = sparsify(assert_loads_alike(model, tmp_path))
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_close(load_sparsified(new_model(name), model.state_dict())(IDS)[0], expected)
    assert_loads_alike(to_stock(model), tmp_path)


def test_a_trainer_can_save_a_given_state_and_resume_from_it(tmp_path):
    from safetensors.torch import load_file

    model, other = (sparsify(pruned(new_model("gpt2"))) for _ in range(2))
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    model.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    assert_close(model(IDS)[0], other(IDS)[0])


def test_layers_that_were_swapped_by_hand_or_kept_a_mask_are_saved_too(tmp_path):
    model = new_model("gpt2")
    block = model.transformer.h[0]
    pruned(block.mlp, keeps_masks=True)
    block.attn.c_proj = nn.SparseLinear(SparseMatrix.coo([5, 0, 5], [1, 3, 1], None, (8, 8)))
    assert_loads_alike(model, tmp_path)
