"""Structs: as values, in fields, as arguments, and under differentiation."""

import copy
import pickle

import numpy as np
import pytest
from support import assert_values, complex_step, uniform

import pullback.taichi as ti

vec2 = ti.types.vector(2, float)
Tag = ti.types.struct(kind=ti.i32, weight=float)


@ti.dataclass
class Ball:
    x: vec2
    v: vec2
    tag: Tag

    GRAVITY = 10.0

    @ti.func
    def advance(self, dt):
        self.v.y -= self.GRAVITY * dt
        self.x += dt * self.v

    @ti.func
    def energy(self):
        return self.tag.weight * (self.v.norm_sqr() / 2 + self.GRAVITY * self.x.y)

    def height(self):
        return self.x.y


def test_members_are_converted_and_default_to_zero(interpreter):
    ball = Ball(1, tag={"kind": 2.9, "weight": 3})
    assert ball.to_dict() == {"x": [1, 1], "v": [0, 0], "tag": {"kind": 2, "weight": 3}}
    assert isinstance(ball, Ball) and not isinstance(ball, Tag) and isinstance(ball.x, vec2)
    ball.x = [4, 5]
    assert (ball.height(), ball["x"].x, ball.keys, len(ball)) == (5, 4, ["x", "v", "tag"], 3)
    assert str(ti.Struct(a=1, b=[1.5, 2], c={"d": 2})) == "{'a': 1, 'b': [1.5, 2.0], 'c': {'d': 2}}"
    with pytest.raises(AttributeError, match="no member 'mass'; it has x, v, tag"):
        ball.mass = 1


def test_a_dataclass_inherits_and_has_defaults(interpreter):
    class Base:
        mass: float = 2.0

    @ti.dataclass
    class Body(Base):
        count: int

        @staticmethod
        @ti.func
        def triple():
            return Body(count=3)

    @ti.kernel
    def total() -> float:
        body = Body.triple()
        return body.mass * body.count

    assert total() == 6


def test_members_may_have_the_names_of_attributes(interpreter):
    f = ti.Struct.field({"shape": int, "keys": int, "field": int, "items": int, "self": int}, shape=2)

    @ti.kernel
    def number():
        for i in f:
            copied = f[i]
            copied.shape, copied.keys, copied.field, copied.items = 1, 2, 3, i
            f[i] = copied

    number()
    assert (f[1].shape, f[1].keys, f[1].field, f[1].items, f.shape[0]) == (1, 2, 3, 1, 1)


def test_an_element_is_a_live_view_in_python(interpreter):
    balls = Ball.field(shape=(2, 3))
    view = balls[1, 2]
    frozen, unpickled = copy.deepcopy(view), pickle.loads(pickle.dumps(view))
    view.tag.weight = 2
    view.x[1] = 7
    balls[0, 0] = view
    assert (balls.tag.weight[0, 0], balls[0, 0].height(), frozen.x[1] + unpickled.height(), balls.shape) == (
        2,
        7,
        0,
        (2, 3),
    )

    other = Ball.field(shape=(2, 3))
    other.from_numpy(balls.to_numpy())
    balls.fill(3)
    assert other[1, 2].to_dict() == {"x": [0, 7], "v": [0, 0], "tag": {"kind": 0, "weight": 2}}
    assert balls[1, 1].to_dict() == {"x": [3, 3], "v": [3, 3], "tag": {"kind": 3, "weight": 3}}


def test_a_refused_write_changes_nothing(interpreter):
    balls = Ball.field(shape=2)
    with pytest.raises(ValueError, match="expected a vector of 2 but got a vector of 3"):
        balls[0] = {"x": [1, 1], "v": [1, 2, 3], "tag": Tag()}
    with pytest.raises(TypeError, match="expected a struct of x, v, tag but got a struct of kind, weight"):
        balls[0] = Tag(1, 1)
    with pytest.raises(ValueError, match="has shape"):
        balls.from_numpy(balls.to_numpy() | {"x": np.ones((2, 2)), "v": np.ones(5)})
    assert not balls.x.to_numpy().any()


def test_assignment_copies_and_methods_work_in_place(engine):
    balls, out = Ball.field(shape=9), ti.field(float, (9, 3))

    @ti.func
    def heavier(a: Ball, b: Ball) -> Ball:
        if a.tag.weight > b.tag.weight:
            return a
        b.tag.kind = 5
        return b

    @ti.kernel
    def run():
        for i in balls:
            balls[i] = Ball(x=[i, 0], v=vec2(1, 2), tag=Tag(1, i))
            before = balls[i]
            balls[i].advance(0.5)
            reference = Ball()
            reference.tag.weight = 4.5
            out[i, 0] = heavier(before, reference).tag.kind + reference.tag.kind
            out[i, 1] = (before if i % 2 else balls[i]).x.x
            _x, velocity, _tag = balls[i]
            out[i, 2] = velocity[i % 2]

    run()
    assert out.to_numpy().tolist() == [
        [1 if i > 4 else 5, i if i % 2 else i + 0.5, -3 if i % 2 else 1] for i in range(9)
    ]


def test_gradients_pass_through_struct_fields(engine):
    balls, loss = Ball.field(shape=7, needs_grad=True), ti.field(float, (), needs_grad=True)
    v, weight = uniform((7, 2)), uniform(7, seed=1)
    balls.v.from_numpy(v)
    balls.tag.weight.from_numpy(weight)

    @ti.kernel
    def step():
        for i in balls:
            balls[i].advance(0.1 * balls[i].tag.weight)

    @ti.kernel
    def measure():
        for i in ti.grouped(balls):
            loss[None] += balls[i].energy()

    def expected(v, weight):
        x, dt = np.zeros((7, 2)), 0.1 * weight[:, None]
        for _ in range(3):
            v = v - dt * [0, 10]
            x = x + dt * v
        return (weight * ((v * v).sum(1) / 2 + 10 * x[:, 1])).sum()

    with ti.ad.Tape(loss):
        for _ in range(3):
            step()
        measure()
    assert_values(balls.grad.v, complex_step(lambda v: expected(v, weight), v))
    assert_values(balls.tag.weight.grad, complex_step(lambda weight: expected(v, weight), weight))
    assert balls.grad[3].tag.to_dict() == {"weight": balls.tag.weight.grad[3]}


def test_structs_are_placed_passed_and_returned(interpreter):
    balls = Ball.field()
    ti.root.dense(ti.i, 2).place(balls)
    ti.root.lazy_grad()

    @ti.kernel
    def swap(target: ti.template(), new: Ball, constant: ti.template()) -> Ball:
        old = target[1]
        new.v += Ball(v=new.x).energy() + new.x
        new.advance(0)
        target[1] = new
        target.grad[1].x = constant.weight
        return old

    swap(balls, Ball(1, 2, Tag(3, 4)), Tag(0, 5))
    old = swap(balls, Ball(), Tag(0, 6))
    assert old.to_dict() == {"x": [1, 1], "v": [3, 3], "tag": {"kind": 3, "weight": 4}}
    assert (old.height(), balls.x.grad[1].y) == (1, 6)
    with pytest.raises(TypeError, match="argument new of kernel swap: expected a struct of x, v, tag"):
        swap(balls, Tag(), Tag())
