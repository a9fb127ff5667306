"""`ti.ad.grad`, `jacobian` and `hessian` inside kernels, against PyTorch and formulas."""

import numpy as np
import pytest
import torch
from support import assert_values, assert_zero, field_of, import_text, integers_of, refused, uniform
from torch.autograd import functional

import pullback
import pullback.taichi as ti

vec2, vec3 = (ti.types.vector(n, ti.f64) for n in (2, 3))


def vectors_of(values):
    field = ti.Vector.field(values.shape[-1], ti.f64, values.shape[:-1], needs_grad=True)
    field.from_numpy(values)
    return field


# Each is written once for kernels and once for PyTorch, as a function of a point, a weight and a count.
@ti.func
def smooth(p, w, n):
    return w * ti.sin(p.x * p.y) / p.norm() + p.z**p.x + ti.atan2(p.y, p.z) * ti.tanh(w * p.x) + p.y**-2


def smooth_in_torch(p, w, n):
    return w * (p[0] * p[1]).sin() / p.norm() + p[2] ** p[0] + p[1].atan2(p[2]) * (w * p[0]).tanh() + p[1] ** -2


@ti.func
def branching(p, w, n):
    if p.x > 1.2:
        return w * ti.exp(p.x * p.y)
    e = p[n % 3] ** 3
    if p.y > 1:
        e *= ti.log(p.y * w)
        if n > 2:
            return e * ti.sqrt(p.z)
    elif p.z > 1:
        e += ti.max(p.x * p.z, p.y) ** 2 * w
    return e * p.z


def branching_in_torch(p, w, n):
    if p[0] > 1.2:
        return w * (p[0] * p[1]).exp()
    e = p[n % 3] ** 3
    if p[1] > 1:
        e = e * (p[1] * w).log()
        if n > 2:
            return e * p[2].sqrt()
    elif p[2] > 1:
        e = e + max(p[0] * p[2], p[1]) ** 2 * w
    return e * p[2]


@ti.func
def looping(p, w, n):
    e = p.x
    for k in range(n):
        if k == 1:
            continue
        p.y = ti.sin(p.y * e) + w
        if p.y > 2.2:
            break
        while e < 2:
            e *= 1 + p.z * p.y
        if e > 4:
            return e * e
    return e * p.y * p.z


def looping_in_torch(p, w, n):
    e, y = p[0], p[1]
    for k in range(n):
        if k == 1:
            continue
        y = (y * e).sin() + w
        if y > 2.2:
            break
        while e < 2:
            e = e * (1 + p[2] * y)
        if e > 4:
            return e * e
    return e * y * p[2]


@ti.func
def summing(p, w, n):
    e, other = p.x * p.y, 0.0
    if n > 0:
        scale = ti.sqrt(p.z)
        for k in range(n):
            j = 0
            while j <= k and e < 9:
                j += 1
                if j != 2:
                    e += ti.sin(j * p.y) * scale
            other -= w * p[k % 3] ** 2
    return e * other + e


def summing_in_torch(p, w, n):
    e, other = p[0] * p[1], 0
    for k in range(n):
        for j in range(1, k + 2):
            if e < 9 and j != 2:
                e = e + (j * p[1]).sin() * p[2].sqrt()
        other = other - w * p[k % 3] ** 2
    return e * other + e


@pytest.mark.parametrize("engine", ["interpreter", "cuda"], indirect=True)
@pytest.mark.parametrize(
    ("energy", "in_torch"),
    [
        (smooth, smooth_in_torch),
        (branching, branching_in_torch),
        (looping, looping_in_torch),
        (summing, summing_in_torch),
    ],
    ids=["smooth", "branching", "looping", "summing"],
)
def test_derivatives_match_pytorch_and_have_their_own(engine, energy, in_torch):
    count = 19
    points, weights, direction = uniform((count, 3)), uniform(count, 1), uniform((count, 3), 2)
    x, w, loss = vectors_of(points), field_of(weights), field_of(0.0)
    slopes = vectors_of(np.zeros((count, 3)))
    curvatures = ti.Matrix.field(3, 3, ti.f64, count, needs_grad=True)

    @ti.kernel
    def evaluate():
        for i in x:
            g = ti.ad.grad(energy)(x[i], w[i], i % 5)
            h = ti.ad.hessian(energy)(x[i], w[i], i % 5)
            slopes[i], curvatures[i] = g, h
            loss[None] += g.dot(h @ g)

    p, v = (torch.tensor(values, requires_grad=True) for values in (points, weights))
    functions = [lambda point, i=i: in_torch(point, v[i], i % 5) for i in range(count)]
    g = torch.stack([functional.jacobian(f, point, create_graph=True) for f, point in zip(functions, p, strict=True)])
    h = torch.stack([functional.hessian(f, point, create_graph=True) for f, point in zip(functions, p, strict=True)])
    torch.einsum("ni,nij,nj", g, h, g).backward()

    with ti.ad.Tape(loss):
        evaluate()
    assert_values(slopes, g.detach())
    assert_values(curvatures, h.detach())
    np.testing.assert_array_equal(curvatures.to_numpy(), curvatures.to_numpy().transpose(0, 2, 1))
    assert_values(x.grad, p.grad)
    assert_values(w.grad, v.grad)
    loss[None] = 0
    with ti.ad.FwdMode(loss, x, direction):
        evaluate()
    assert_values(loss.dual, (p.grad.numpy() * direction).sum())
    assert_values(slopes.dual, np.einsum("nij,nj->ni", h.detach(), direction))


@ti.func
def bend(p, m):
    return ti.Vector([p.x * p.y * m[0, 1], ti.sin(p.z * m[1, 0]) + m.determinant() * p.x])


def bend_in_torch(p, m):
    return torch.stack([p[0] * p[1] * m[0, 1], (p[2] * m[1, 0]).sin() + m.det() * p[0]])


def test_a_jacobian_has_a_row_for_each_result_and_counts_a_matrix_by_rows(machine_code):
    point, matrix = uniform(3), uniform((2, 2), 1)
    by_point, by_matrix, curvature = (ti.Matrix.field(*shape, ti.f64, ()) for shape in [(2, 3), (2, 4), (4, 4)])
    slope, outward = ti.Matrix.field(2, 2, ti.f64, ()), ti.Matrix.field(4, 2, ti.f64, ())

    @ti.func
    def size(m, p):
        return bend(p, m).norm_sqr()

    @ti.func
    def square(q):
        return q.outer_product(q)

    @ti.kernel
    def evaluate(p: vec3, m: ti.types.matrix(2, 2, ti.f64)):
        by_point[None], by_matrix[None] = ti.ad.jacobian(bend, argnums=(0, 1))(p, m)
        slope[None], curvature[None] = ti.ad.grad(size)(m, p), ti.ad.hessian(size)(m, p)
        outward[None] = ti.ad.jacobian(square)(p.xy)

    evaluate(point, matrix)
    p, m = torch.tensor(point), torch.tensor(matrix)
    expected = functional.jacobian(bend_in_torch, (p, m))
    assert_values(by_point, expected[0])
    assert_values(by_matrix, expected[1].reshape(2, 4))
    assert_values(slope, functional.jacobian(lambda m: bend_in_torch(p, m).square().sum(), m))
    assert_values(curvature, functional.hessian(lambda m: bend_in_torch(p, m).square().sum(), m).reshape(4, 4))
    assert_values(outward, functional.jacobian(lambda q: q.outer(q), p[:2]).reshape(4, 2))


@ti.dataclass
class Particle:
    position: vec2
    mass: ti.f64
    kind: ti.i32

    @ti.func
    def energy(self, g):
        return self.mass**2 * g * self.position.y * self.position.x * self.kind

    weight = ti.ad.grad(energy)


def test_structs_and_tuples_nest(machine_code):
    particles = Particle.field(shape=3)
    particles[0] = Particle([2, 3], 5, 2)

    @ti.kernel
    def evaluate() -> tuple[vec2, float, float, vec2, float]:
        particles[1] = ti.ad.grad(Particle.energy)(particles[0], 0.5)
        h = ti.ad.hessian(Particle.energy, (0, 1))(particles[0], 0.5)
        own = h[0].position[0].mass, h[0].mass[0].mass, h[1][0].mass, h[0].position[1]
        return own[0], own[1], own[2], own[3], particles[0].weight(0.5)

    found = evaluate()
    assert particles[1].to_dict() == {"position": [75, 50], "mass": 60, "kind": 0}
    assert [np.asarray(each).tolist() for each in found] == [[30, 20], 12, 120, [150, 100], 300]


def test_methods_read_their_objects_and_follow_changes(machine_code):
    @ti.data_oriented
    class Chain:
        def __init__(self):
            self.rest, self.stiffness = field_of([1.0, 2.0]), 3.0
            self.curvature = ti.ad.hessian(self.energy, 1)

        @ti.func
        def energy(self, i, length: float = 4.0):
            return self.stiffness * (length - self.rest[i]) ** 3

        force = ti.ad.grad(energy, 1)

        @ti.kernel
        def evaluate(self) -> vec3:
            return ti.ad.grad(self.energy, argnums=1)(0, 3), self.force(1, length=3.0), self.curvature(1)

    chain = Chain()
    assert chain.evaluate().to_list() == [36, 9, 36]
    chain.rest = field_of([2.0, 0.0])
    assert chain.evaluate().to_list() == [9, 81, 72]


def test_each_derivative_has_its_own_perturbation(engine):
    x, found = field_of(3.0), field_of(np.zeros(6))

    @ti.func
    def product(a, b):
        return a * a * b * x[None]

    @ti.func
    def plus(b, a):
        return a + b

    @ti.func
    def outer(a):
        return a * ti.ad.grad(plus)(a, a)

    @ti.func
    def cube(a):
        return a**3 * ti.ad.constant(a)

    @ti.kernel
    def evaluate():
        a = x[None]
        found[0] = ti.ad.grad(product)(a, a)
        found[1], found[2] = ti.ad.grad(product, (1, 0))(a, a)
        found[3] = ti.ad.grad(outer)(a)
        found[4] = ti.ad.grad(ti.ad.grad(ti.ad.grad(product), 1))(a, a)
        found[5] = ti.ad.hessian(cube)(a)

    with ti.ad.FwdMode(found, x):
        evaluate()
    assert_values(found, [54, 27, 54, 1, 6, 54])
    assert_values(found.dual, [54, 27, 54, 0, 2, 18])


def test_a_gradient_of_zero_keeps_its_derivative(engine):
    x, loss = vectors_of(np.array([[3.0, 4.0]])), field_of(0.0)
    stiffness = ti.Matrix.field(2, 2, ti.f64, (), needs_grad=False)

    @ti.func
    def spring(d):
        return 0.5 * (d.norm() - 5) ** 2

    @ti.kernel
    def evaluate():
        stiffness[None] = ti.ad.hessian(spring)(x[0])
        loss[None] = ti.ad.grad(spring)(x[0]).x

    with ti.ad.Tape(loss):
        evaluate()
    assert loss[None] == 0
    assert_values(stiffness, [[0.36, 0.48], [0.48, 0.64]])
    assert_values(x.grad, [[0.36, 0.48]])


def test_a_branch_not_taken_adds_nothing(engine):
    x, found = field_of([0.0, 4.0]), field_of(np.zeros((2, 2)))

    @ti.func
    def guarded(a, b):
        return ti.select(a > 1, ti.sqrt(a) * b, a * a * b)

    @ti.kernel
    def evaluate():
        for i in x:
            found[i, 0] = ti.ad.grad(guarded, (0, 1))(x[i], 2.0)[0]
            found[i, 1] = ti.ad.hessian(guarded, (0, 1))(x[i], 2.0)[0][0]

    evaluate()
    assert_values(found, [[0, 4], [0.5, -1 / 16]])


def test_effects_happen_once(engine, capsys):
    x, seen, loss = field_of([1.0, 2.0, 3.0]), field_of(np.zeros(3)), field_of(0.0)
    calls = integers_of(0)

    @ti.func
    def energy(p, i, square: ti.template(), total: ti.template()):
        calls[None] += 1
        square += p.x * p.x
        total += p.x
        seen[i] += square
        print("at", i)
        return square * p.x * p.y

    @ti.kernel
    def evaluate():
        total = 0.0
        for i in x:
            square = 1.0
            h = ti.ad.hessian(energy)(vec2(x[i], 1), i, square, total)
            loss[None] += h[0, 0] * square
        loss[None] += total

    with ti.ad.Tape(loss):
        evaluate()
    values = x.to_numpy()
    assert calls[None] == 3
    assert capsys.readouterr().out == "at 0\nat 1\nat 2\n"
    assert_values(seen, 1 + values**2)
    assert_values(loss, (7 * values + 6 * values**3).sum())
    assert_values(x.grad, 7 + 18 * values**2)


def test_a_sum_sees_what_its_loop_read_and_writes_once(engine):
    weights, visits = field_of([1.0, 2.0, 3.0]), integers_of(0)

    @ti.func
    def total(p, consumes: ti.template()):
        e = 0.0
        for i in weights:
            e += weights[i] * p.x * p.y
            visits[None] += 1
            if ti.static(consumes):
                weights[i] = 0
        return e

    @ti.kernel
    def slope(consumes: ti.template()) -> vec2:
        return ti.ad.grad(total)(vec2(1, 2), consumes)

    assert slope(False).to_list() == slope(True).to_list() == [12, 6]
    assert visits[None] == 6
    assert_zero(weights)


def test_random_numbers_are_drawn_once(machine_code):
    @ti.func
    def noisy(a):
        return a * ti.random()

    @ti.kernel
    def draw(differentiates: ti.template()) -> vec2:
        first = ti.ad.grad(noisy)(2.0) if ti.static(differentiates) else noisy(1.0)
        return first, ti.random()

    drawn = []
    for differentiates in (True, False):
        ti.init(default_fp=ti.f64)
        drawn.append(draw(differentiates).to_list())
    assert drawn[0] == drawn[1]
    assert drawn[0][0] != drawn[0][1]


def test_a_loop_at_the_top_level_reads_arrays_of_any_length(machine_code):
    @ti.func
    def polynomial(a, coefficients: ti.types.ndarray()):
        total = 0.0
        for i in coefficients:
            total = total * a + coefficients[i]
        return total / coefficients.shape[0]

    @ti.kernel
    def slope(a: float, coefficients: ti.types.ndarray()) -> float:
        return ti.ad.grad(polynomial)(a, coefficients) * coefficients.shape[0]

    for length in (3, 5, 8):
        coefficients = uniform(length)
        assert slope(0.7, coefficients) == pytest.approx(np.polyval(np.polyder(coefficients), 0.7))


def test_a_derivative_has_the_type_of_its_argument(interpreter):
    @ti.func
    def mixed(a, b):
        return a * a * b

    @ti.kernel
    def evaluate(b: ti.f64) -> tuple[ti.f64, ti.f64]:
        return ti.ad.grad(mixed, (0, 1))(3.0, b)

    assert evaluate(0.1) == (float(np.float32(0.6)), 9)


def test_an_object_that_is_called_as_a_func_can_be_differentiated(interpreter):
    class Cube:
        @ti.func
        def __call__(self, a):
            return a**3

    slope = ti.ad.grad(Cube())

    @ti.kernel
    def evaluate() -> float:
        return slope(2.0)

    assert evaluate() == 12


def test_the_library_can_be_differentiated(interpreter):
    @ti.kernel
    def evaluate() -> vec3:
        along = ti.ad.grad(ti.math.length)(vec2(3, 4))
        return along.x, along.y, ti.ad.hessian(ti.sin)(1.0)

    assert evaluate().to_list() == pytest.approx([0.6, 0.8, -np.sin(1)])


def test_a_fault_in_the_func_is_raised(machine_code):
    x = field_of([1.0, 2.0])

    @ti.func
    def scaled(a, i):
        return a * x[i]  # here

    @ti.kernel
    def slope(i: int) -> float:
        return ti.ad.grad(scaled)(1.0, i)

    with refused(pullback.OutOfRange, "x"):
        slope(2)
    assert slope(1) == 2


MISTAKES = [
    ("ti.ad.grad(pair)(1.0)", "the result of pair is a vector of 2 but ti.ad.grad needs a scalar; use ti.ad.jacobian"),
    ("ti.ad.hessian(nothing)(1.0)", "the result of nothing is None but must be a scalar"),
    ("ti.ad.grad(whole)(1.0)", "the result of whole holds no float"),
    ("ti.ad.grad(whole)(1)", "argument a of ti.ad.grad(whole) holds no float"),
    ("ti.ad.grad(whole)(x)", "must be a scalar, a vector, a matrix or a struct"),
    ("ti.ad.grad(whole, 1)(1.0)", "is by argument 1, counted from 0, which this call does not have"),
    ("ti.ad.grad(whole, (0, 0))(1.0)", "must hold different positions"),
    ("ti.ad.grad(whole, 'a')(1.0)", "must be a position or a tuple of positions"),
    ("ti.ad.grad(x[0])", "takes a ti.func"),
    ("ti.ad.grad(through_memory)(1.0)", "writes x from its argument and may read that back"),
    ("ti.ad.grad(through_later_trips)(1.0)", "writes x from its argument and may read that back"),
    ("ti.ad.grad(through_bits)(1.0)", "bits have no derivative"),
    ("ti.ad.grad(changes)(ti.Struct(a=1.0))", "cannot assign"),
    ("ti.ad.hessian(ti.math.length)(ti.Vector.one(float, 1100))", "more than 1000000 operations"),
]

FUNCS = """
import pullback.taichi as ti
x = ti.field(float, 2)
@ti.func
def pair(a):
    return ti.Vector([a, a])
@ti.func
def nothing(a):
    pass
@ti.func
def whole(a):
    return int(a)
@ti.func
def through_memory(a):
    x[0] = a * a
    return x[1]
@ti.func
def through_later_trips(a):
    total = 0.0
    for i in range(2):
        total += x[0]
        x[0] = a
    return total
@ti.func
def through_bits(a):
    return ti.bit_cast(ti.bit_cast(a, ti.i32) + 1, ti.f32)
@ti.func
def changes(s: ti.template()):
    s.a += 1
    return s.a
@ti.kernel
def run():
    {}  # here
"""


@pytest.mark.parametrize(("call", "message"), MISTAKES, ids=[call for call, _ in MISTAKES])
def test_mistakes_are_refused_with_their_line(interpreter, tmp_path, call, message):
    module = import_text(tmp_path / "mistake.py", FUNCS.format(call))
    with pytest.raises(ti.TaichiCompilationError) as caught:
        module.run()
    assert message in str(caught.value)
    assert "# here" in str(caught.value)
    assert_zero(module.x)


def test_python_cannot_call_one(interpreter):
    with pytest.raises(ti.TaichiSyntaxError, match=r"only a kernel or a ti.func can call ti.ad.grad\(smooth\)"):
        ti.ad.grad(smooth)(vec3(1), 1.0, 0)
