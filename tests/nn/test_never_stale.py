"""Whatever writes into a sparse layer's buffers, every kind of call gives the right result."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import functional_call, stack_module_state, vjp, vmap
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from paddle_ops import SparseMatrix, nn
from paddle_ops.segments import plans
from tests.support import EMULATED, exact

pytestmark = [
    pytest.mark.wiring,
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]

INPUTS, OUTPUTS = 300, 6
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def new_layer(device="cpu", nnz=400):
    rows, columns = torch.randint(OUTPUTS, (nnz,)), torch.randint(INPUTS, (nnz,))
    layer = nn.SparseLinear(SparseMatrix.coo(rows, columns, exact(nnz), (OUTPUTS, INPUTS)))
    return layer.to(device)


def by_autograd(function):
    def run(x, grad):
        out = function(x := x.detach().requires_grad_())
        return out, *torch.autograd.grad(out, x, grad)

    return run


def by_transforms(layer):
    def run(x, grad):
        out, pull_back = vjp(vmap(layer), x)
        return out, *pull_back(grad)

    return run


def exported(layer):
    x = layer.values.new_zeros(3, INPUTS)
    return by_autograd(torch.export.export(layer, (x,)).module())


def compiled(layer, backend="aot_eager"):
    return by_autograd(torch.compile(layer, backend=backend, fullgraph=True))


MODES = {"eager": by_autograd, "compiled": compiled, "exported": exported, "func": by_transforms}


@pytest.fixture(params=MODES)
def prepare(request):
    """Turns a layer into a function that gives its result and its input's gradient."""
    torch.compiler.reset()
    return MODES[request.param]


def assert_acts_like(run, source):
    weight = source.weight.to_dense().detach()
    x, grad = (exact(3, size, device=weight.device) for size in (INPUTS, OUTPUTS))
    torch.testing.assert_close(run(x, grad), (x @ weight.T, grad @ weight))


def warmed_up(prepare, layer):
    run = prepare(layer)
    assert_acts_like(run, layer)
    return run


def overwrite(layer, source):
    for key, tensor in layer.state_dict().items():
        tensor.data.copy_(source.state_dict()[key])


def average_by_hand(layer, source, decay=0.9, steps=3):
    for _ in range(steps):
        for mine, theirs in zip(layer.buffers(), source.buffers()):
            mine.data.copy_(mine.data * decay + theirs.data * (1 - decay))


def test_uncounted_writes_of_a_whole_pattern(prepare, device):
    layer, first, second = (new_layer(device) for _ in range(3))
    run = warmed_up(prepare, layer)
    overwrite(layer, first)
    assert_acts_like(run, first)
    for mine, theirs in zip(layer.buffers(), second.buffers()):
        mine.data.copy_(theirs)
    layer.load_state_dict(second.state_dict())
    assert_acts_like(run, second)


def test_inductor_follows_a_new_pattern(device):
    layer, source = new_layer(device), new_layer(device)
    run = warmed_up(lambda layer: compiled(layer, "inductor"), layer)
    overwrite(layer, source)
    assert_acts_like(run, source)
    assert_acts_like(by_autograd(layer), source)


def test_a_moving_average_of_unchanged_buffers(prepare, device):
    source = new_layer(device)
    layer = copy.deepcopy(source)
    run = prepare(layer)
    for _ in range(2):  # Before the first call, and after it.
        average_by_hand(layer, source)
        assert not torch.equal(layer.indices, source.indices)
        assert_acts_like(run, source)


def saved_and_loaded(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_a_state_dict(layer):
    other = new_layer(layer.values.device)
    other.load_state_dict(layer.state_dict())
    return other


@pytest.mark.parametrize(
    "copied", [copy.deepcopy, saved_and_loaded, through_a_state_dict, lambda layer: layer.cpu()]
)
def test_copies_of_an_averaged_layer_are_whole(copied, device):
    source = new_layer(device)
    layer = copy.deepcopy(source)
    average_by_hand(layer, source)
    layer.shape.data -= 1
    other = copied(layer)
    assert_acts_like(by_autograd(other), source.to(other.values.device))


@pytest.mark.parametrize("use_buffers", [False, True])
def test_averaged_model(use_buffers, prepare, device):
    source = new_layer(device)
    average = AveragedModel(source, None, None, get_ema_multi_avg_fn(0.9), use_buffers)
    run = prepare(average.module)
    for _ in range(3):
        average.update_parameters(source)
    assert torch.equal(average.module.indices, source.indices)
    assert_acts_like(run, source)


def halfway(average, new, _):
    return (average + new) / 2


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("copied", [lambda x: x, copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("nnz", [400, 30])
def test_an_average_refuses_a_source_whose_pattern_changed(use_buffers, copied, nnz, device):
    source = torch.nn.Sequential(new_layer(device))
    average = copied(AveragedModel(source, avg_fn=halfway, use_buffers=use_buffers))
    first = new_layer(device, nnz)
    source[0].load_state_dict(first.state_dict())  # Nothing has been averaged yet.
    for _ in range(2):
        average.update_parameters(source)
    source[0].load_state_dict(new_layer(device, nnz).state_dict())
    with pytest.raises(RuntimeError, match="the pattern of 0 has changed since this AveragedModel"):
        average.update_parameters(source)
    assert_acts_like(by_autograd(average), first)


@pytest.mark.parametrize("name", ["indptr", "indices", "order", "average"])
def test_damage_is_named_until_a_load_mends_it(name, prepare):
    source = new_layer()
    layer = copy.deepcopy(source)
    run = warmed_up(prepare, layer)
    if name == "average":
        average_by_hand(layer, new_layer(), 0.999, 1)
    else:
        getattr(layer, name).data //= 2
    for damaged in (run, run, by_autograd(copy.deepcopy(layer))):
        with pytest.raises(RuntimeError, match="does not match its checksum"):
            assert_acts_like(damaged, source)
    with pytest.raises(ValueError, match=r"checksum|indptr|permutation"):
        new_layer().load_state_dict(layer.state_dict())
    layer.load_state_dict(source.state_dict())
    assert_acts_like(run, source)


def test_dcp_load_needs_no_later_load(prepare, device, tmp_path):
    layer, source = new_layer(device), new_layer(device)
    run = warmed_up(prepare, layer)
    dcp.save(source.state_dict(), checkpoint_id=tmp_path)
    dcp.load(layer.state_dict(), checkpoint_id=tmp_path)
    assert_acts_like(run, source)


def test_other_buffers_may_stand_in(device):
    layer = new_layer(device)
    for nnz in [400, 400, 30, 400]:  # Fresh tensors often reuse the address of the last.
        source = new_layer(device, nnz)
        state = {key: x.clone() for key, x in source.state_dict().items()}
        assert_acts_like(by_autograd(lambda x, s=state: functional_call(layer, s, x)), source)
    assert_acts_like(by_autograd(layer), layer)


def test_an_ensemble_of_patterns(device):
    layers, x = [new_layer(device) for _ in range(3)], exact(3, INPUTS, device=device)
    base = copy.deepcopy(layers[0]).to("meta")
    ensemble = vmap(lambda state: functional_call(base, state, x))
    assert torch.equal(ensemble(stack_module_state(layers)), torch.stack([f(x) for f in layers]))


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_rewriting_the_same_pattern_costs_no_transpose_and_spoils_no_graph(
    mode, device, monkeypatch
):
    """As DistributedDataParallel does before each call."""
    torch.compiler.reset()
    layer, x = new_layer(device), exact(3, INPUTS, device=device).requires_grad_()
    call = layer if mode == "eager" else torch.compile(layer, backend="aot_eager", fullgraph=True)
    built, build = [], plans._transpose_pattern
    monkeypatch.setattr(plans, "_transpose_pattern", lambda *a: built.append(1) or build(*a))
    for _ in range(3):
        first = call(x).sum()
        for buffer in layer.buffers():
            buffer.copy_(buffer.clone())
        (grad,) = torch.autograd.grad(first + call(x).sum(), x)
        assert torch.equal(grad[0], 2 * layer.weight.to_dense().sum(0))
    assert len(built) == 1


@pytest.mark.skipif(EMULATED, reason="the GPU does not tell the host, as for any uncounted write")
def test_a_graph_from_before_an_uncounted_write_raises():
    layer, x = new_layer(), exact(3, INPUTS)
    loss = layer(x).sum()
    overwrite(layer, new_layer())
    layer(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_matrix_from_before_a_load_keeps_its_pattern(device):
    layer = new_layer(device)
    snapshot = layer.weight.with_values(layer.values.detach().clone())
    before = snapshot.to_dense()
    layer.load_state_dict(new_layer(device).state_dict())
    assert torch.equal(snapshot.to_dense(), before)


def test_the_copy_is_freed_with_the_layer(device):
    layer = new_layer(device)
    kept = weakref.ref(layer.weight.pattern.indices)
    gc.collect()
    assert kept() is layer.weight.pattern.indices
    del layer
    assert kept() is None


def test_twelve_blocks_of_different_sizes_share_a_graph(device):
    torch.compiler.reset()
    backend = CompileCounterWithBackend("aot_eager")
    for nnz in range(20, 32):
        block = torch.nn.Sequential(new_layer(device, nnz), torch.nn.Identity())
        call = torch.compile(block, backend=backend, fullgraph=True, dynamic=True)
        assert_acts_like(by_autograd(call), block[0])
    assert backend.frame_count == 1
    assert torch._dynamo.config.force_parameter_static_shapes


@needs_gpu
@pytest.mark.parametrize("load", ["dcp", "load_state_dict"])
@pytest.mark.parametrize("is_same", [True, False])
def test_a_cuda_graph_outlives_loads_and_eager_calls(load, is_same, tmp_path):
    layer = new_layer("cuda")
    source = copy.deepcopy(layer) if is_same else new_layer("cuda")
    inputs = [exact(3, size, device="cuda") for size in (INPUTS, OUTPUTS)]
    stream, graph, run = torch.cuda.Stream(), torch.cuda.CUDAGraph(), by_autograd(layer)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run(*inputs)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        results = run(*inputs)

    def replay(*given):
        for x, new in zip(inputs, given):
            x.copy_(new)
        graph.replay()
        return results

    if load == "dcp":
        dcp.save(source.state_dict(), checkpoint_id=tmp_path)
        dcp.load(layer.state_dict(), checkpoint_id=tmp_path)
    else:
        layer.load_state_dict(source.state_dict())
    for each in (replay, run):
        assert_acts_like(each, source)
    torch.cuda.empty_cache()
    litter = [torch.full((1400,), -1, dtype=torch.int32, device="cuda") for _ in range(200)]
    assert_acts_like(replay, source)
    del litter


@needs_gpu
def test_inductors_cuda_graphs_follow_a_new_pattern():
    torch.compiler.reset()
    layer = new_layer("cuda")
    run = by_autograd(torch.compile(layer, mode="reduce-overhead", fullgraph=True))
    for source in (copy.deepcopy(layer), new_layer("cuda")):
        overwrite(layer, source)
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            assert_acts_like(run, source)
