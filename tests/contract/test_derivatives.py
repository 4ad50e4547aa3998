"""Autograd in both modes and to second order, and the transforms of torch.func."""

import re
from functools import partial

import pytest
import torch
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

from tests.contract.case import Case, assert_identical
from tests.contract.table import each_row

pytestmark = pytest.mark.wiring


def directions(case, name):
    return tuple(case.sample.floats(f"{name}{i}", x.shape) for i, x in enumerate(case.operands))


def on_cpu(tensors):
    return tuple(x.cpu() for x in tensors)


@each_row()
def test_gradcheck(row, device):
    case = Case(row, device=device)
    with row.expecting("batched gradients"):
        assert torch.autograd.gradcheck(
            case,
            case.leaves(),
            fast_mode=True,
            check_forward_ad=True,
            check_batched_grad=True,
            check_batched_forward_grad=True,
        )


@each_row()
def test_gradgradcheck(row, device):
    case = Case(row, device=device)
    with row.expecting("gradgradcheck"):
        assert torch.autograd.gradgradcheck(
            case, case.leaves(), fast_mode=True, check_fwd_over_rev=True
        )


@each_row()
def test_each_gradient_alone(row, device):
    case = Case(row, device=device)
    for i, expected in enumerate(case.expected()[1:]):
        operands = list(case.operands)
        operands[i] = leaf = case.leaves()[i]
        result = case(*operands)
        result.backward(case.gradient_for(result))
        case.assert_matches([leaf.grad], [expected])


@each_row()
def test_grad_and_jvp(row, device):
    case = Case(row, device=device)
    weights, everything = case.gradient_for(case()), tuple(range(len(case.operands)))
    gradients = grad(lambda *xs: (case(*xs) * weights).sum(), everything)(*case.operands)
    case.assert_matches(gradients, case.expected()[1:])

    tangents = directions(case, "tangent")
    expected = torch.autograd.functional.jvp(case.reference, case.wide_operands(), on_cpu(tangents))
    case.assert_matches(jvp(case, case.operands, tangents), expected)


@each_row()
def test_jacobians_and_hessians(row, device):
    """On a plane through the operands, which keeps the matrices small."""
    case = Case(row, device=device)
    axes = directions(case, "first"), directions(case, "second")

    def on_plane(function, at):
        points = zip(*([x.to(at.device) for x in xs] for xs in (case.operands, *axes)))
        waves = function(*(x + at[0] * u + at[1] * v for x, u, v in points)).flatten().sin()
        return torch.stack([waves.sum(), waves[::2].square().sum()])

    ours, theirs = partial(on_plane, case), partial(on_plane, case.reference)
    origin = torch.zeros(2, dtype=torch.float64)

    def jacobian(at):
        return torch.autograd.functional.jacobian(theirs, at, create_graph=True)

    first, second = jacobian(origin), torch.autograd.functional.jacobian(jacobian, origin)
    origin = origin.to(device)
    case.assert_matches([jacfwd(ours)(origin), jacfwd(jacfwd(ours))(origin)], [first, second])
    with row.expecting("batched gradients"):
        case.assert_matches([jacrev(ours)(origin)], [first])
        for nested in (hessian(ours), jacrev(jacrev(ours)), jacrev(jacfwd(ours))):
            case.assert_matches([nested(origin)], [second])


@each_row()
def test_vmap(row, device):
    case = Case(row, device=device)
    other = directions(case, "other")
    with row.expecting("vmap"):
        stacked = [torch.stack(pair, -1) for pair in zip(case.operands, other)]
        expected = [case.reference(), case.reference(*on_cpu(other))]
        case.assert_matches(vmap(case, -1)(*stacked), expected)

        # The last operand alone, as in an ensemble.
        *fixed, _ = case.operands
        expected[1] = case.reference(*on_cpu([*fixed, other[-1]]))
        case.assert_matches(vmap(partial(case, *fixed), -1)(stacked[-1]), expected)
        assert vmap(case, -1)(*(x[..., :0] for x in stacked)).shape == (0, *expected[0].shape)


@each_row(lambda row: row.takes("offsets", "lengths", "ids"))
def test_vmap_over_indices(row, device):
    cases = Case(row, device=device), Case(row, device=device, sizes=(5, 2, 4, 0, 0), seed=1)
    if row.takes("ids"):
        cases[1].inputs["ids"] //= 4  # Fewer distinct ones.
    names = cases[0].operand_names + cases[0].index_names
    stacked = {name: torch.stack([case.inputs[name] for case in cases]) for name in names}
    with row.expecting("vmap over indices"):
        results = vmap(lambda batched: row.run(**cases[0].inputs | batched))(stacked)
        cases[0].assert_matches(results, [case().cpu() for case in cases])


@each_row()
def test_a_result_may_be_changed_in_place_or_backward_says_so(row, device):
    case = Case(row, device=device)
    expected = case.results(lambda *operands: case(*operands) * 2)
    if re.search("(?<!log_)softmax", row.name):  # As in torch, its backward reads the result.
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            case.results(lambda *operands: case(*operands).mul_(2))
    else:
        assert_identical(case.results(lambda *operands: case(*operands).mul_(2)), expected)


@each_row()
def test_a_gradient_penalty_through_abs(row, device):
    """Its second derivative reaches the operator as a ZeroTensor, which has no memory."""
    case = Case(row, device=device)

    def penalty_gradients(f, leaves):
        first = torch.autograd.grad(f(*leaves).abs().sum(), leaves, create_graph=True)
        penalty = sum(x.to_dense().square().sum() for x in first)
        return torch.autograd.grad(penalty, leaves, materialize_grads=True)

    wide = [x.requires_grad_() for x in case.wide_operands()]
    expected = penalty_gradients(case.reference, wide)
    case.assert_matches(penalty_gradients(case, case.leaves()), expected)
