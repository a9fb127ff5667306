"""Solves under PyTorch's transforms, against `torch.linalg.solve`."""

import numpy as np
import pytest
import test_sparse_matrices as sparse
import torch
from test_solves import BICGSTAB, CG, Cubic, N, Rod
from torch_cases import QUIET

import pullback
import pullback.taichi as ti
from pullback.torch import differentiable

pytestmark = QUIET


def layer_of(rod, solve):
    @differentiable
    def layer(k, b):
        rod.k.from_torch(k), rod.b.from_torch(b), rod.x.fill(0), rod.loss.fill(0)
        rod.run(solve, steps=2)
        return rod.loss.to_torch()

    return layer


def twin_of(rod):
    def twin(k, b):
        for _ in range(2):
            x = torch.linalg.solve(torch.diag(k**2) + torch.tensor(rod.matrix(np.zeros(N))), b)
            b, k = x.sin() + 0.5, k + 0.1 * x
        return (torch.arange(N, dtype=x.dtype).cos() + 0.3) @ x**2

    return twin


def inputs_of(rod):
    return tuple(torch.tensor(values, requires_grad=True) for values in (rod.stiffness, rod.load))


@pytest.mark.parametrize(("solve", "above"), [(CG, 1.0), (BICGSTAB, 0.3)])
def test_a_hessian_through_implicit_steps(machine_code, solve, above):
    rod = Rod(above=above)
    layer, twin, inputs = layer_of(rod, solve), twin_of(rod), inputs_of(rod)
    expected = torch.autograd.functional.hessian(twin, inputs)
    torch.testing.assert_close(torch.autograd.functional.hessian(layer, inputs), expected)
    torch.testing.assert_close(torch.func.hessian(layer)(*inputs), expected[0][0])


def test_a_root_has_second_derivatives(machine_code):
    rod = Cubic(above=0.3)
    assert torch.autograd.gradgradcheck(layer_of(rod, None), inputs_of(rod), fast_mode=True)


def sparse_layer(kind):
    scene = sparse.Scene()

    @differentiable
    def layer(amounts):
        scene.amounts.from_torch(amounts), scene.loss.fill(0)
        matrix = scene.build()
        sparse.measure(scene.loss, sparse.solve(matrix @ matrix.transpose(), scene.b, kind), sparse.WEIGHTS)
        return scene.loss.to_torch()

    return layer


@pytest.mark.parametrize("kind", ["LLT", "LU", "CG"])
def test_a_hessian_through_a_sparse_matrix(machine_code, kind):
    def twin(amounts):
        matrix = amounts.new_zeros(sparse.N, sparse.N).index_put(tuple(torch.tensor(sparse.PLACES.T)), amounts, True)
        return torch.tensor(sparse.WEIGHTS) @ torch.linalg.solve(matrix @ matrix.T, torch.tensor(sparse.LOAD)) ** 2

    amounts = torch.tensor(sparse.AMOUNTS)
    actual, expected = (torch.autograd.functional.hessian(each, amounts) for each in (sparse_layer(kind), twin))
    torch.testing.assert_close(actual, expected)


def test_a_batch_of_solves(machine_code):
    rod = Rod()
    k, b = (each.detach() for each in inputs_of(rod))
    batch = torch.stack([k, 2 * k, k.flip(0)])
    actual, expected = (
        torch.vmap(torch.func.grad_and_value(each), (0, None))(batch, b) for each in (layer_of(rod, CG), twin_of(rod))
    )
    torch.testing.assert_close(actual, expected)


def test_a_member_of_a_batch_that_does_not_converge_is_an_error(machine_code):
    rod = Rod()
    k, b = (each.detach() for each in inputs_of(rod))
    with pytest.raises(pullback.GradientError, match="on other values it did not converge"):
        torch.vmap(layer_of(rod, CG), (0, None))(torch.stack([k, k * torch.nan]), b)


def test_what_the_host_has_decided_is_not_repeated_for_a_batch(machine_code):
    rod, scene = Cubic(), sparse.Scene()
    k, b = (each.detach() for each in inputs_of(rod))
    with pytest.raises(pullback.Unsupported, match=r"under vmap.*it calls custom_root"):
        torch.vmap(layer_of(rod, None), (0, None))(torch.stack([k, 2 * k]), b)

    @differentiable
    def product(amounts):
        scene.amounts.from_torch(amounts)
        return scene.build() @ torch.tensor(sparse.LOAD)

    with pytest.raises(pullback.Unsupported, match=r"under vmap.*it builds a sparse matrix"):
        torch.vmap(product)(torch.tensor(np.stack([sparse.AMOUNTS, 2 * sparse.AMOUNTS])))


def test_a_solve_that_a_custom_gradient_hides_has_no_tangent(machine_code):
    rod = Rod()

    @ti.ad.grad_replaced
    def hidden(*arguments, tol):
        return CG(*arguments, tol=tol)

    @ti.ad.grad_for(hidden)
    def partner(*arguments, tol):
        pass

    inputs = tuple(each.detach() for each in inputs_of(rod))
    with pytest.raises(pullback.Unsupported, match=r"forward mode: it calls MatrixFreeCG inside"):
        torch.func.jvp(layer_of(rod, hidden), inputs, inputs)
