"""`explain` and `gradcheck` name a kink that was hit exactly."""

import pytest
from support import field_of, refused

import pullback
import pullback.taichi as ti


@ti.kernel
def identity(kind: ti.template(), x: ti.template(), loss: ti.template()):
    """Each adds x itself, in a way whose derivative at zero is not 1."""
    for i in x:
        v = x[i]
        if ti.static(kind == "a tie in max"):
            loss[None] += ti.max(v, 0.0) - ti.max(-v, 0.0)  # here
        if ti.static(kind == "a tie in min"):
            loss[None] += ti.min(v, 0.0) - ti.min(-v, 0.0)  # here
        if ti.static(kind == "abs of zero"):
            loss[None] += ti.select(i < 9, abs(v), 0.0) * ti.floor(ti.tanh(v) + 1) * 2 - abs(v)  # here
        if ti.static(kind == "the norm of a zero vector"):
            loss[None] += ti.Vector([v, 0]).norm() * (ti.floor(ti.tanh(v) + 1) * 2 - 1)  # here
        if ti.static(kind == "a comparison of equal values"):
            if v != 0:  # here
                loss[None] += v


KINDS = ["a tie in max", "a tie in min", "abs of zero", "the norm of a zero vector", "a comparison of equal values"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_named_only_where_it_is_hit(kind, interpreter):
    x, loss = field_of([1.0, 0.0, -2.0]), field_of(0.0)
    with ti.ad.Tape(loss) as tape:
        identity(kind, x, loss)
    assert f"Kernel identity hits a kink exactly, at {kind}" in tape.explain(x)
    assert (loss[None], x.grad.to_numpy().tolist()) == (-1, [1, 0, 1])
    with refused(pullback.GradientError, f"Kernel identity hits a kink exactly, at {kind}"):
        ti.ad.gradcheck(lambda: identity(kind, x, loss), loss, [x])

    x[1] = 1e-9
    with ti.ad.Tape(loss) as tape:
        identity(kind, x, loss)
    assert "kink" not in tape.explain(x)
    x[1] = 0
    assert "kink" not in tape.explain(x)


def test_gradcheck_finds_one_in_state_that_is_overwritten(engine):
    x, loss = field_of([2.0, 1.0]), field_of(0.0)

    @ti.kernel
    def step():
        for i in x:
            x[i] -= 1
        for i in x:
            x[i] = ti.max(x[i], 0.0) - ti.max(-x[i], 0.0)  # here
        for i in x:
            x[i] += 5
            loss[None] += x[i]

    with refused(pullback.GradientError, "Kernel step hits a kink exactly, at a tie in max"):
        ti.ad.gradcheck(step, loss, [x])
    assert x.to_numpy().tolist() == [2, 1]


def test_explain_follows_a_chain_and_changes_nothing(engine):
    x, y, other, loss = field_of([2.0, 1.0]), field_of([0.0, 0.0]), field_of(1.0), field_of(0.0)

    @ti.kernel
    def shift():
        for i in x:
            y[i] += x[i] - 1

    @ti.kernel
    def measure():
        for i in y:
            loss[None] += abs(y[i])

    @ti.kernel
    def add_other():
        loss[None] += other[None]

    with ti.ad.Tape(loss) as tape:
        shift()
        measure()
        add_other()
    assert "Kernel measure hits a kink exactly, at abs of zero" in tape.explain(x)
    assert "kink" not in tape.explain(other)
    assert (y.to_numpy().tolist(), loss[None]) == ([1, 0], 2)
